"""N-dimensional views of registered memory. They hold no data, and no list of pieces."""

from __future__ import annotations

from itertools import islice
from math import prod

from towline import _native
from towline._dtypes import check_same, check_same_or_bytes
from towline._errors import InvalidError, LimitError, RangeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any, SupportsIndex

    from towline._dtypes import Element
    from towline._native import Axis, Blocks

    Shape = Sequence[SupportsIndex]

# A view may have more axes than a transfer, which takes 16, on its way to fewer.
_MOST_AXES = 1024
_WHOLE: Any = slice(None)


def _length(axis: Axis) -> int:
    count, _, ids = axis
    return count if ids is None else len(ids) // 8


def _is_number(key: Any) -> bool:
    """Torch's __index__ takes a boolean of no dimensions, which would be a mask in an array."""
    if isinstance(key, int):
        return not isinstance(key, bool)
    if getattr(key, "ndim", 0) or not hasattr(key, "__index__"):
        return False
    return not (hasattr(key, "item") and isinstance(key.item(), bool))


def _numbers(arguments: tuple[Any, ...]) -> list[int]:
    """Takes both f(1, 2) and f((1, 2))."""
    is_packed = len(arguments) == 1 and not _is_number(arguments[0])
    numbers = list(islice(arguments[0] if is_packed else arguments, _MOST_AXES + 1))
    if len(numbers) > _MOST_AXES:
        raise LimitError(f"a tensor has at most 16 axes, not over {_MOST_AXES}")
    if not all(map(_is_number, numbers)):
        raise TypeError(f"expected integers, not {numbers}")
    return [number.__index__() for number in numbers]


def _resolve(shape: list[int], elements: int) -> tuple[int, ...] | None:
    """The shape with its -1 filled in; None unless it has that many elements."""
    if shape.count(-1) == 1 and (known := -prod(shape)) > 0:
        shape = [elements // known if count == -1 else count for count in shape]
    return tuple(shape) if min(shape, default=0) >= 0 and prod(shape) == elements else None


def _choose(axis: Axis, key: Any) -> tuple[int, Axis | None]:
    """How far the first element moves, and what is left of the axis."""
    count, stride, ids = axis
    if isinstance(key, slice) and ids is None:
        kept = range(count)[key]
        shift = kept.start * stride if kept else 0
        return shift, (len(kept), stride * kept.step * (len(kept) > 1), None)
    steps = range(count) if ids is None else memoryview(ids).cast("q")
    length = _length(axis)
    if _is_number(key):
        if not 0 <= key.__index__() < length:
            raise RangeError(f"index {key} is out of range: the axis has {length}")
        return steps[key.__index__()] * stride, None
    if isinstance(key, slice):
        return 0, (count, stride, bytes(steps[key]))
    chosen = _native.read_ids(key, length)
    if ids is not None:
        chosen = _native.read_ids([steps[at] for at in memoryview(chosen).cast("q")], count)
    return 0, (count, stride, chosen)


def _restride(axes: Sequence[Axis], shape: Sequence[int]) -> list[Axis] | None:
    """The same elements in another shape, if strides can say that."""
    if not prod(shape):
        return [(count, 0, None) for count in shape]
    runs: list[Axis] = []
    for count, stride, ids in axes:
        if ids is None and runs and runs[-1][1:] == (count * stride, None):
            runs[-1] = (runs[-1][0] * count, stride, None)
        elif ids is not None or count > 1:
            runs.append((count, stride, ids))
    result: list[Axis] = []
    for wanted in reversed(shape):
        count, stride, ids = runs[-1] if runs else (1, 0, None)
        if ids is not None and wanted == _length(runs[-1]):
            result.append(runs.pop())
        elif wanted == 1:
            result.append((1, 0, None))
        elif ids is not None or count % wanted:
            return None
        else:
            result.append((wanted, stride, None))
            runs[-1:] = [(count // wanted, stride * wanted, None)] if count > wanted else []
    return None if runs else result[::-1]


class Tensor:
    """A strided view of a region, from `Region.tensor()`, as one side of a transfer or a lease.

    Index it like an array, with numbers, slices, `...`, None and one array of ids. Elements pair up
    in row-major order, and two Tensors must have the same shape and dtype.
    """

    __slots__ = (
        "_axes",
        "_blocks",
        "_dtype",
        "_is_stack",
        "_offset",
        "_strided_shape",
        "itemsize",
        "shape",
    )

    def __init__(
        self, blocks: Blocks, is_stack: bool, offset: int, axes: Iterable[Axis], element: Element
    ) -> None:
        # A stack's first axis is its blocks. `_axes` are the rest, within each block.
        self._blocks, self._is_stack = blocks, is_stack
        self._offset, self._axes = offset, tuple(axes)
        self.itemsize, self._dtype = element
        lengths = [count if ids is None else len(ids) // 8 for count, _, ids in self._axes]
        # Only a reshape() that strides cannot express makes the two shapes differ.
        self.shape = self._strided_shape = (len(blocks), *lengths) if is_stack else tuple(lengths)

    @classmethod
    def _over(cls, block: Blocks, shape: Shape | SupportsIndex, element: Element) -> Tensor:
        asked, itemsize = _numbers((shape,)), element[0]
        if itemsize <= 0:
            raise InvalidError(f"an element has at least 1 byte, not {itemsize}")
        elements, rest = divmod(block.nbytes, itemsize)
        if rest or (counts := _resolve(asked, elements)) is None:
            raise InvalidError(
                f"shape {tuple(asked)}, of {itemsize}-byte elements, does not come to the "
                f"region's {block.nbytes} bytes"
            )
        return cls(block, False, 0, [(elements, itemsize, None)], element).reshape(counts)

    def _check_strided(self) -> None:
        if self.shape != self._strided_shape:
            raise InvalidError(
                f"strides cannot turn {self._strided_shape} into {self.shape} here, so that "
                "reshape() must come last; index and permute before it"
            )

    def _with(self, axes: Iterable[Axis]) -> Tensor:
        return Tensor(
            self._blocks, self._is_stack, self._offset, axes, (self.itemsize, self._dtype)
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Tensor with no axes has no length")
        return self.shape[0]

    def _spell_out(self, key: object) -> list[Any]:
        """The key as a list, with any `...` replaced by whole slices."""
        keys = list(key) if isinstance(key, tuple) else [key]
        gaps, given, arrays = [], 0, 0
        for at, entry in enumerate(keys):
            if entry is ...:
                gaps.append(at)
            elif entry is not None:
                given += 1
                arrays += not (isinstance(entry, slice) or _is_number(entry))
        if len(gaps) > 1 or given > len(self.shape):
            raise RangeError(f"too many indices, or more than one `...`, for shape {self.shape}")
        if arrays > 1:
            raise TypeError("an index holds one array of ids at most; index again for another axis")
        if gaps:
            keys[gaps[0] : gaps[0] + 1] = [_WHOLE] * (len(self.shape) - given)
        return keys

    def __getitem__(self, key: object) -> Tensor:
        """An axis that is chosen by ids stays in its place. A negative number or id is an error."""
        self._check_strided()
        keys = self._spell_out(key)
        blocks, is_stack, offset = self._blocks, self._is_stack, self._offset
        if is_stack:
            if (first := keys.pop(0) if keys else _WHOLE) is None:
                raise InvalidError("the axis of a stack stays first")
            is_stack = not _is_number(first)
            blocks = blocks[first if is_stack else first.__index__()]
        remaining = iter(self._axes)
        axes: list[Axis] = []
        for entry in keys:
            shift, axis = (0, (1, 0, None)) if entry is None else _choose(next(remaining), entry)
            offset += shift
            if axis:
                axes.append(axis)
        axes += remaining
        return Tensor(blocks, is_stack, offset, axes, (self.itemsize, self._dtype))

    def permute(self, *axes: SupportsIndex | Shape) -> Tensor:
        """The same elements, with the axes in this order."""
        self._check_strided()
        order = [axis + self.ndim * (axis < 0) for axis in _numbers(axes)]
        if sorted(order) != list(range(self.ndim)):
            raise InvalidError(f"{_numbers(axes)} is not an order of {self.ndim} axes")
        return self._in_order(order)

    def _in_order(self, order: list[int]) -> Tensor:
        if self._is_stack and order.pop(0):
            raise InvalidError("the axis of a stack stays first")
        return self._with([self._axes[axis - self._is_stack] for axis in order])

    def swapaxes(self, first: int, second: int) -> Tensor:
        """Exchange two axes, as between HND and NHD order."""
        ndim = len(self.shape)
        if not (-ndim <= first < ndim and -ndim <= second < ndim):
            raise InvalidError(f"shape {self.shape} has no axes {first} and {second}")
        self._check_strided()
        order = list(range(ndim))
        order[first], order[second] = order[second], order[first]
        return self._in_order(order)

    def reshape(self, *shape: SupportsIndex | Shape) -> Tensor:
        """The same elements in the same order. It never copies.

        Where numpy's reshape would copy, as across ids, the result can be moved or leased, but no
        longer indexed or permuted.
        """
        counts = _resolve(_numbers(shape), prod(self.shape))
        if counts is None:
            raise InvalidError(f"cannot reshape {self.shape} into {tuple(_numbers(shape))}")
        keeps_stack = not self._is_stack or counts[:1] == (len(self._blocks),)
        axes = (
            _restride(self._axes, counts[self._is_stack :])
            if keeps_stack and self._blocks
            else None
        )
        result = self._with(self._axes if axes is None else axes)
        result.shape = counts
        return result

    def _as_blocks(self) -> Blocks:
        return self._blocks._reshard(self._offset, self.itemsize, self._axes)

    def _check_pair(self, into: object) -> None:
        """Called by the extension: compares shapes, since equal sizes let a wrong order through."""
        if not isinstance(into, Tensor):
            return check_same_or_bytes(self._dtype, getattr(into, "_dtype", None))
        if self._dtype != into._dtype:
            check_same(self._dtype, into._dtype, "give tensor() an element's size as its dtype")
        if (self.shape, self.itemsize) != (into.shape, into.itemsize):
            raise InvalidError(
                f"unequal shapes: the source is {self!r} and the destination {into!r}; "
                "permute() or reshape() one of them"
            )

    def __repr__(self) -> str:
        return f"<Tensor {self.shape} of {self.itemsize}-byte elements>"


def stack(tensors: Iterable[Tensor]) -> Tensor:
    """Equal views of one owner's regions, such as one for each layer, along a new first axis."""
    parts = list(tensors)
    if not parts:
        raise InvalidError("there is nothing to stack")
    first, dtype = parts[0], None
    for at, part in enumerate(parts):
        if not isinstance(part, Tensor):
            raise TypeError(f"expected Tensors, not {type(part)}; call tensor() on a Region")
        part._check_strided()
        if part._is_stack:
            raise InvalidError(f"tensor {at} is a stack already; stack all of its parts at once")
        dtype = dtype or part._dtype
        if part._dtype not in (dtype, None):
            raise InvalidError(
                f"unequal dtypes: tensor {at} is {part._dtype} and an earlier one {dtype}; "
                "make each a part of a group"
            )
        if (part._axes, part._offset, part.itemsize, part._blocks.nbytes) != (
            first._axes,
            first._offset,
            first.itemsize,
            first._blocks.nbytes,
        ):
            raise InvalidError(
                f"tensor {at}, {part!r}, is not the same view of as large a region as the first, "
                f"{first!r}; stack whole tensors, and then index the stack"
            )
    blocks = _native.concat(part._blocks for part in parts)
    return Tensor(blocks, True, first._offset, first._axes, (first.itemsize, dtype))
