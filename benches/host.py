"""Evening out what a virtual machine's host does to a measurement."""

import mmap

_MADV_POPULATE_WRITE = 23


def back_free_memory(size: int) -> None:
    """Touch and free memory, so that every load starts from the same state.

    A virtual machine may hand free pages back to its host within seconds, and the first touch of
    those can cost more than a whole load. Who pays would depend on who ran just before.
    """
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
    if size:
        mmap.mmap(-1, size, flags).close()


def back_free_huge_pages(size: int) -> None:
    """The same in huge pages, which is quicker and leaves them whole for the load."""
    if size:
        with mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            memory.madvise(_MADV_POPULATE_WRITE)
