"""Checking the caller's arrays, and making more of their kind, without importing any framework."""

import mmap
import sys
from collections import defaultdict
from math import prod
from typing import Any

from towline._errors import InvalidError
from towline._native import PooledBytes

Array = Any
Shape = tuple[int, ...]

_LEAST_POOLED = 64 << 10
_KEPT_OF_EACH_SIZE = 4


class Pool:
    """Host memory for outputs. Fresh pages would cost several times the call that fills them."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def take(self, size: int) -> PooledBytes:
        capacity = 1 << (size - 1).bit_length()
        free = self._free[capacity]
        del free[_KEPT_OF_EACH_SIZE:]
        try:
            block = free.pop()
        except IndexError:
            # Each expert has room for every token, and most of that is never touched.
            no_reserve = 0x4000
            block = mmap.mmap(-1, capacity, mmap.MAP_PRIVATE | no_reserve)
        return PooledBytes(block, size, free)


class Arrays:
    """One framework's arrays, in one group's memory."""

    bf16: Any
    fp8: Any
    boolean: Any

    def __init__(self, module: Any, gpu: int | None) -> None:
        self._module, self._gpu, self._pool = module, gpu, Pool()
        self.float32, self.int32, self.int64 = module.float32, module.int32, module.int64

    def empty(self, shape: Shape, dtype: Any) -> Array:
        raise NotImplementedError

    def start(self, array: Array) -> int:
        """The address of an array that `empty` made."""
        raise NotImplementedError

    def locate(self, name: str, array: Array) -> tuple[int, Shape]:
        """The address and the strides, in items, of one of the caller's arrays."""
        raise NotImplementedError

    def _is_plain(self, array: Array, is_output: bool) -> bool:
        raise NotImplementedError

    def shape(self, name: str, array: Array, axes: str) -> Shape:
        shape: Shape | None = getattr(array, "shape", None)
        if shape is None or len(shape) != axes.count(",") + 1:
            found = f"a {type(array).__name__}" if shape is None else list(shape)
            raise InvalidError(f"`{name}` must be an array of [{axes}], not {found}")
        return shape

    def check(self, name: str, array: Array, dtype: Any, shape: Shape) -> tuple[int, Shape]:
        located = self.locate(name, array)
        if array.dtype != dtype:
            raise InvalidError(f"`{name}` must be {dtype}, not {array.dtype}")
        if array.shape != shape:
            raise InvalidError(f"`{name}` must have shape {list(shape)}, not {list(array.shape)}")
        return located

    def address(
        self, name: str, array: Array, dtype: Any, shape: Shape, is_output: bool = False
    ) -> int:
        """The address of an array, which must be contiguous and as described."""
        if self._is_plain(array, is_output) and array.dtype == dtype and array.shape == shape:
            return self.start(array)
        self.check(name, array, dtype, shape)
        raise InvalidError(f"`{name}` must be contiguous{' and writable' * is_output}")

    def optional(self, name: str, array: Array, dtype: Any, shape: Shape) -> int:
        return 0 if array is None else self.address(name, array, dtype, shape, True)

    def routing(self, experts: Array, tokens: int | None = None) -> tuple[int, int, int, int]:
        count, top_k = self.shape("experts", experts, "tokens, top-k")
        is_wide = experts.dtype == self.int64
        if not is_wide and experts.dtype != self.int32:
            raise InvalidError(f"`experts` must be int32 or int64, not {experts.dtype}")
        shape = (count if tokens is None else tokens, top_k)
        return self.address("experts", experts, experts.dtype, shape), -8 if is_wide else -4, *shape


class _Torch(Arrays):
    def __init__(self, torch: Any, gpu: int | None) -> None:
        super().__init__(torch, gpu)
        self.bf16, self.fp8, self.boolean = torch.bfloat16, torch.float8_e4m3fn, torch.bool
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self.start = torch.Tensor.data_ptr  # type: ignore[method-assign]

    def empty(self, shape: Shape, dtype: Any) -> Array:
        size = prod(shape) * dtype.itemsize
        # torch parses sizes a third faster as arguments than as a tuple.
        if size < _LEAST_POOLED or self._gpu is not None:
            return self._module.empty(*shape, dtype=dtype, device=self._device)
        return self._module.frombuffer(self._pool.take(size), dtype=dtype).view(*shape)

    def locate(self, name: str, array: Array) -> tuple[int, Shape]:
        if not isinstance(array, self._module.Tensor):
            raise InvalidError(f"`{name}` must be a tensor too, not a {type(array).__name__}")
        if array.device != self._device:
            raise InvalidError(f"`{name}` is on {array.device}, and the group on {self._device}")
        return array.data_ptr(), array.stride()

    def _is_plain(self, array: Array, is_output: bool) -> bool:
        return (
            isinstance(array, self._module.Tensor)
            and (array.is_cpu if self._gpu is None else array.device == self._device)
            and array.is_contiguous()
        )


class _Numpy(Arrays):
    """numpy has neither bf16 nor FP8, so unsigned integers hold their bits."""

    def __init__(self, numpy: Any, gpu: int | None) -> None:
        if gpu is not None:
            raise InvalidError(f"a numpy array is on the host, and the group on GPU {gpu}")
        super().__init__(numpy, gpu)
        self.bf16, self.fp8, self.boolean, self.float32, self.int32, self.int64 = map(
            numpy.dtype, ("uint16", "uint8", "bool", "float32", "int32", "int64")
        )

    def empty(self, shape: Shape, dtype: Any) -> Array:
        size = prod(shape) * dtype.itemsize
        memory = None if size < _LEAST_POOLED else self._pool.take(size)
        return self._module.ndarray(shape, dtype, memory)

    def start(self, array: Array) -> int:
        return int(array.ctypes.data)

    def locate(self, name: str, array: Array) -> tuple[int, Shape]:
        if not isinstance(array, self._module.ndarray):
            raise InvalidError(f"`{name}` must be a numpy array too, not a {type(array).__name__}")
        if any(stride % array.itemsize for stride in array.strides):
            raise InvalidError(f"`{name}` has strides that are not whole items")
        return self.start(array), tuple(stride // array.itemsize for stride in array.strides)

    def _is_plain(self, array: Array, is_output: bool) -> bool:
        return (
            isinstance(array, self._module.ndarray)
            and array.flags.c_contiguous
            and (array.flags.writeable or not is_output)
        )


def arrays_like(kind: type, gpu: int | None) -> Arrays:
    for name, base, arrays in (("torch", "Tensor", _Torch), ("numpy", "ndarray", _Numpy)):
        if (module := sys.modules.get(name)) and issubclass(kind, getattr(module, base)):
            return arrays(module, gpu)
    raise InvalidError(f"a group takes torch tensors or numpy arrays, not a {kind.__name__}")
