"""Returning freed memory to the system."""

import ctypes
import sys


def release_freed_memory() -> None:
    """glibc keeps the pages of small freed arrays, which large ones cannot then use."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
