"""The commands that talk to a cluster."""
