"""What masters and agents say to each other. No sockets."""
