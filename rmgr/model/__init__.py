"""Records, units and the configuration. No I/O."""
