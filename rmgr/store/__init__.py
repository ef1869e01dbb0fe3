"""What outlives the master."""
