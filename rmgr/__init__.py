"""A batch system for machines that people also use. The public Python interface is `rmgr.client`."""

__version__ = "0.1.0"
