"""The C library's heap."""

_LARGEST_BUFFER_BYTES = 4 * 2**20


def reuse_large_buffers() -> None:
    """Or each piece of a stream lands on fresh pages, whose faults cost more than all that is done with it.

    Once a block has been freed, glibc keeps smaller ones on its heap, and trims that only past twice its size.
    """
    bytes(_LARGEST_BUFFER_BYTES)
