"""A process setting that speeds training on a CPU."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Have glibc reuse freed memory for the rest of this process. Call it before JAX computes.

    XLA allocates a step's buffers anew each time, and glibc returns large blocks to the kernel
    at once, so each step would fault all its pages in again. The command line calls this.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting, value in (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1):
            ctypes.CDLL(None).mallopt(setting, value)
