"""What the core knows, and the work that is left for `Cluster.settle`. Nothing here decides anything."""
