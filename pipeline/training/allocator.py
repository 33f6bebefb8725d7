"""By default glibc hands each step's large buffers back, and the next step faults them in again.

That can take longer than the step's arithmetic.
"""

import ctypes
from contextlib import suppress

# For GLIBC_TUNABLES, which is read as a process starts. Only the first arena can keep buffers above 64 MB.
TUNABLES = "glibc.malloc.arena_max=1:glibc.malloc.hugetlb=1"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        # An older glibc refuses the second, and keeps the first.
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_MMAP_THRESHOLD, 2**30)


def release_freed_memory() -> None:
    """After something as large as a table has gone."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
