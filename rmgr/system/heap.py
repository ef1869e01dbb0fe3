"""The C library's heap."""

from functools import cache

_LARGEST_BUFFER_BYTES = 8 * 2**20
_TRIM_SECONDS = 30.0


@cache
def reuse_large_buffers() -> None:
    """Or each piece of a stream lands on fresh pages, whose faults cost more than all that is done with it.

    Once a block has been freed, glibc keeps smaller ones on its heap, and trims that only past twice its size.
    """
    bytes(_LARGEST_BUFFER_BYTES)


async def trim_now_and_then() -> None:
    """Gives back the pages that streams and handshakes have left free, where the C library can."""
    # Not at the top, since commands import this module too.
    import asyncio
    import ctypes

    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        await asyncio.sleep(_TRIM_SECONDS)
        trim(0)
