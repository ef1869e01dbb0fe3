"""The commands that run the master's side in their own process."""
