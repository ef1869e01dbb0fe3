"""Every decision of the master: synchronous, with the time as an argument and no I/O."""
