"""Keeping freed memory in the process, for a loop that allocates the same large tensors at every step."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1  # the parameters of mallopt(3)
_M_MMAP_MAX = -4


def retain_freed_memory() -> None:
    """Stop glibc from returning freed memory to the kernel, so that reusing it causes no page fault.

    This lasts until the process exits, so only a command may call it. Other C libraries are left unchanged.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
