"""What glibc does with freed memory. With any other C library, these do nothing."""

import ctypes
import os
import platform

# mallopt's number for each setting, by the variable with which a user would set it instead.
# Larger blocks, such as the logits, still go back: kept, they would leave holes that raise the peak.
SETTINGS = {"MALLOC_TRIM_THRESHOLD_": (-1, 2**30), "MALLOC_MMAP_THRESHOLD_": (-3, 2**25)}

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Has glibc keep freed memory for reuse, unless the user has tuned it.

    Otherwise one layer's tensors go back to the system, and the next layer faults their pages in again.
    """
    if _GLIBC and not SETTINGS.keys() & os.environ.keys():
        for number, size in SETTINGS.values():
            _GLIBC.mallopt(number, size)


def return_freed_memory() -> None:
    """Hands the heap's free pages back to the system now."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
