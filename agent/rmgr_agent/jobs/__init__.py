"""Spawning, freezing, killing and reaping jobs."""
