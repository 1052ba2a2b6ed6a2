"""Memory from the CUDA driver's virtual memory management, whose pages can be swapped."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint8, c_uint64, c_void_p

HANDLE_TYPES = {"none": 0, "descriptor": 1, "fabric": 8}  # CUmemAllocationHandleType
CHUNK_SIZE = 4 << 20  # a multiple of the allocation granularity, which is 2 MiB
_PINNED, _ON_DEVICE, _READ_WRITE = 1, 1, 3
_NO_FLAGS = c_uint64(0)


class DriverError(Exception):
    pass


class _Location(ctypes.Structure):  # CUmemLocation
    _fields_ = (("type", c_int), ("gpu", c_int))


class _Properties(ctypes.Structure):  # CUmemAllocationProp
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", _Location),
        ("windows_metadata", c_void_p),
        ("flags", c_uint8 * 8),
    )


class _Access(ctypes.Structure):  # CUmemAccessDesc
    _fields_ = (("location", _Location), ("flags", c_int))


def _call(name, *arguments):
    driver, error = ctypes.CDLL("libcuda.so.1"), c_char_p()
    if result := getattr(driver, name)(*arguments):
        driver.cuGetErrorName(result, byref(error))
        raise DriverError(f"{name} gave {(error.value or b'an error').decode()} ({result})")


class Chunks:
    """A range of addresses, mapped to one physical allocation for each CHUNK_SIZE of `data`."""

    def __init__(self, gpu, handle_type, data):
        location = _Location(_ON_DEVICE, gpu)
        self._properties = _Properties(_PINNED, HANDLE_TYPES[handle_type], location)
        self._access, self._context = _Access(location, _READ_WRITE), c_void_p()
        self._handles = [c_uint64() for _ in range(len(data) // CHUNK_SIZE)]
        self.size, device, start = len(data), c_int(), c_uint64()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), gpu)
        _call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        anywhere = c_size_t(0), c_uint64(0)  # the alignment, and the address
        self._call("cuMemAddressReserve", byref(start), c_size_t(self.size), *anywhere, _NO_FLAGS)
        self.address = start.value
        for chunk in range(len(self._handles)):
            self._map(chunk, data)

    def _call(self, name, *arguments):
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            _call(name, *arguments)
        finally:
            _call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _range_of(self, chunk):
        return c_uint64(self.address + chunk * CHUNK_SIZE), c_size_t(CHUNK_SIZE)

    def _map(self, chunk, data):
        (start, size), handle = self._range_of(chunk), self._handles[chunk]
        self._call("cuMemCreate", byref(handle), size, byref(self._properties), _NO_FLAGS)
        self._call("cuMemMap", start, size, c_size_t(0), handle, _NO_FLAGS)
        self._call("cuMemSetAccess", start, size, byref(self._access), c_size_t(1))
        self._call("cuMemcpyHtoD_v2", start, data[chunk * CHUNK_SIZE :], size)
        self._call("cuCtxSynchronize")

    def swap(self, chunks, data):
        """Gives the chunks new pages, as vLLM's sleep mode does, with their parts of `data`."""
        for chunk in chunks:
            self._call("cuMemUnmap", *self._range_of(chunk))
            self._call("cuMemRelease", self._handles[chunk])
        for chunk in chunks:
            self._map(chunk, data)

    def download(self):
        data = ctypes.create_string_buffer(self.size)
        self._call("cuMemcpyDtoH_v2", data, c_uint64(self.address), c_size_t(self.size))
        return data.raw
