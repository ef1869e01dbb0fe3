"""What the host is and how loaded it is."""
