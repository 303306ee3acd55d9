"""Has glibc keep freed memory while there is work. Getting a new page costs several times as much as filling it."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_libc = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    _libc.mallopt(_M_MMAP_MAX, 0)
    _libc.mallopt(_M_TRIM_THRESHOLD, -1)


def give_back() -> None:
    _libc.malloc_trim(0)
