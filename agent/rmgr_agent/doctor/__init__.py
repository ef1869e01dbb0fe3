"""`rmgr doctor`: whether jobs can run on this host, and what to fix."""
