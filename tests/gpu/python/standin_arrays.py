"""See arrays.py. A tensor here has just the parts of torch's that Towline and the tests use."""

import ctypes
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

_BLOCK, _CHUNKS = 0, 1
_GPUS = 2
_library = ctypes.CDLL("libstandin.so")
_library.standin_alloc.restype = ctypes.c_uint64
_library.standin_alloc.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t]
_library.standin_back_door.restype = _library.standin_stream_open.restype = ctypes.c_void_p
_library.standin_back_door.argtypes = _library.standin_free.argtypes = [ctypes.c_uint64]
_library.standin_stream_hold.argtypes = [ctypes.c_void_p, ctypes.c_bool]
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
_CAPSULE_NAME = b"dltensor"


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("dimensions", ctypes.c_int32),
        ("type", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("rest", ctypes.c_uint64 * 4),
    )


class Tensor:
    def __init__(self, size, gpu):
        expands = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
        self.nbytes, self.device = size, SimpleNamespace(type="cuda", index=gpu)
        self._address = _library.standin_alloc(gpu, _CHUNKS if expands else _BLOCK, size, 0)
        self.back_door = _library.standin_back_door(self._address)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self._address, False),
        }

    def __del__(self, free=_library.standin_free):
        free(self._address)

    def __len__(self):
        return self.nbytes

    def data_ptr(self):
        return self._address

    def untyped_storage(self):
        return self

    def is_contiguous(self):
        return True

    def numel(self):
        return self.nbytes

    def element_size(self):
        return 1

    def __dlpack_device__(self):
        return 10 if "hip" in os.environ["GPU_STANDIN"] else 2, self.device.index

    def __dlpack__(self):
        shape = ctypes.pointer(ctypes.c_int64(self.nbytes))
        self._described = _DLTensor(self._address, self.__dlpack_device__(), 1, (1, 8, 1, 0), shape)
        return _new_capsule(ctypes.addressof(self._described), _CAPSULE_NAME, None)

    def as_floats(self, bits, numbers):
        """A matrix, known only through DLPack. `numbers` has its shape and then its strides."""
        described = _DLTensor(self._address, self.__dlpack_device__(), 2, (2, bits, 1, 0), numbers)
        described.rest[0] = ctypes.addressof(numbers) + 16
        return SimpleNamespace(
            __dlpack__=lambda: _new_capsule(ctypes.addressof(described), _CAPSULE_NAME, None)
        )


class PinnedBytes(bytearray):
    def __init__(self, data):
        super().__init__(data)
        self.nbytes, self.back_door = len(data), ctypes.addressof(ctypes.c_char.from_buffer(self))
        self._pin(self.nbytes)

    def _pin(self, size):
        _library.standin_pin(ctypes.c_void_p(self.back_door), ctypes.c_size_t(size))

    def __del__(self):
        self._pin(0)


def gpu_count():
    return _GPUS


def has_peer_access(first, second):
    return True


def synchronize(tensor):
    pass


def upload(data, into=None, gpu=0):
    tensor = into or Tensor(len(data), gpu)
    ctypes.memmove(tensor.back_door, bytes(data), len(data))
    return tensor


def download(tensor):
    return bytearray(ctypes.string_at(tensor.back_door, tensor.nbytes))


def random_bytes(size, seed, gpu=0):
    tensor, source = Tensor(size, gpu), random.Random(seed)
    for start in range(0, size, 1 << 20):
        part = source.randbytes(min(size - start, 1 << 20))
        ctypes.memmove(tensor.back_door + start, part, len(part))
    return tensor


def pinned_copy(tensor):
    return PinnedBytes(download(tensor))


def as_words(tensor):
    import numpy  # only benchmarks need numpy, which is slow to import

    return numpy.frombuffer((ctypes.c_char * len(tensor)).from_address(tensor.back_door), "i8")


def new_stream():
    device = SimpleNamespace(type="cuda", index=0)
    return SimpleNamespace(cuda_stream=_library.standin_stream_open(0), device=device)


@contextmanager
def late_fill(tensor, data, stream):
    handle = stream and stream.cuda_stream
    _library.standin_stream_hold(handle, True)
    yield
    upload(data, tensor)
    _library.standin_stream_hold(handle, False)


def copy_seconds(destination, source):
    start = time.perf_counter()
    ctypes.memmove(destination.back_door, source.back_door, source.nbytes)
    return time.perf_counter() - start


class Matmuls:
    """The stand-in runs no application's kernels, so a thread of the host multiplies."""

    description = "256 x 256 x 256 in fp32, on the host"

    def __init__(self):
        import numpy

        self._matrix = numpy.random.default_rng(0).random((256, 256), "f4")
        self._thread = ThreadPoolExecutor(1)

    def _multiply(self, count):
        start = time.perf_counter()
        for _ in range(count):
            self._matrix @ self._matrix
        return time.perf_counter() - start

    def start(self, count):
        self._run = self._thread.submit(self._multiply, count)

    def is_running(self):
        return not self._run.done()

    def seconds(self):
        return self._run.result()
