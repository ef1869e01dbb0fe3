"""A step: `launcher` in the calling command, and on each host a `runner` that starts the tasks there."""
