"""Memory straight from the system: fresh pages, and mapped files."""

import ctypes
import os
import weakref
from ctypes import c_bool, c_char_p, c_size_t, c_void_p
from pathlib import Path

from tvm_ep.runtime.host.c_library import Problem, declare

prefer_huge_pages = declare("prefer_huge_pages", None, c_void_p, c_size_t)
discard_pages = declare("discard_pages", None, c_void_p, c_size_t)
drop_file_pages = declare("drop_file_pages", None, c_void_p, c_size_t)
_allocate_pages = declare("allocate_pages", c_void_p, c_size_t)
_free_pages = declare("free_pages", None, c_void_p, c_size_t)
_map_file = declare("map_file", c_bool, c_char_p, c_bool, c_void_p, ctypes.POINTER(Problem))
_unmap_file = declare("unmap_file", None, c_void_p)

Buffer = ctypes.Array[ctypes.c_uint8]


def allocate(size: int) -> Buffer:
    """Zeros that take memory only once they are written, and are freed with the last view."""
    if not (address := _allocate_pages(size)):
        raise MemoryError(f"could not allocate {size} bytes")
    pages = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(pages, _free_pages, address, size).atexit = False
    return pages


def map_file(path: Path) -> Buffer:
    """A whole file, which must never be written to. It is unmapped with the last view."""
    native = (c_size_t * 7)()  # C's `MappedFile`, which begins with the address and the size
    if not _map_file(os.fsencode(path), False, native, problem := Problem()):
        raise OSError(str(problem))
    content = (ctypes.c_uint8 * native[1]).from_address(native[0])
    weakref.finalize(content, _unmap_file, native).atexit = False
    return content
