"""Settings of glibc's allocator, for the processes that emtn owns."""

import ctypes
import platform

# The parameter numbers of mallopt(3).
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_SETTINGS = {
    # With an arena for each thread, one stage cannot reuse what the stage before it freed.
    _M_ARENA_MAX: 1,
    # Temporary arrays reuse freed pages, which avoids a page fault for each 4 KiB of them.
    _M_MMAP_THRESHOLD: 16 * 2**20,
    _M_TRIM_THRESHOLD: 64 * 2**20,
}


def configure_allocator() -> None:
    """Reduce this process's peak memory and page faults. Call it before starting any thread."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)
