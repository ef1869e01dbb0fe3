"""The few operating-system habits that daemons and clients share."""
