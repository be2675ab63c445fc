"""Mapping a file that is still growing.

Python's own `mmap` keeps a descriptor for each mapping, and cannot map what a file has yet to grow into.
"""

import ctypes
import mmap
import os
import weakref

from fastrl_lite._files import File, failure

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value


def map_ahead(file: File, size: int) -> memoryview:
    """`size` bytes, mapped for as long as a view of them lives. Only those that the file has may be read."""
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.descriptor, 0)
    if address == _MAP_FAILED:
        code = ctypes.get_errno()
        raise failure(file.path, OSError(code, os.strerror(code)))
    mapping = (ctypes.c_ubyte * size).from_address(address)
    unmap = weakref.finalize(mapping, _libc.munmap, address, size)
    unmap.atexit = False  # other threads may still be reading then
    return memoryview(mapping).cast("B")
