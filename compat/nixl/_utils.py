"""Raw memory for examples and tests."""

import ctypes

__all__ = ["ba_buf", "free_passthru", "malloc_passthru", "verify_transfer"]

_libc = ctypes.CDLL(None)
_libc.calloc.restype = ctypes.c_void_p
_libc.calloc.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]


def malloc_passthru(size: int, /) -> int:
    """The address of `size` zeroed bytes."""
    address: int | None = _libc.calloc(size, 1)
    if address is None:
        raise MemoryError(f"cannot allocate {size} bytes")
    return address


def free_passthru(address: int, /) -> None:
    _libc.free(address)


def ba_buf(address: int, size: int, /) -> None:
    """Fill the range with 0xBA."""
    ctypes.memset(address, 0xBA, size)


def verify_transfer(first: int, second: int, size: int, /) -> None:
    """Raise AssertionError unless the two ranges hold the same bytes."""
    if ctypes.string_at(first, size) != ctypes.string_at(second, size):
        raise AssertionError(f"the {size} bytes at {first:#x} and at {second:#x} differ")
