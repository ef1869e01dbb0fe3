"""Grid Engine."""

# The directory below $SGE_ROOT/bin, whatever the machine: the commands are the same on all.
ARCH = "lx-amd64"
