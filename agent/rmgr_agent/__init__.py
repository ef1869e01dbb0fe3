"""The agent: reports a host's load and runs its jobs."""
