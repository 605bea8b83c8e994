"""Operators that rearrange, cut, join and pad."""

import itertools
from collections.abc import Sequence

from tvm_ep.compiler.frontend.ops.creation import as_shape
from tvm_ep.compiler.frontend.ops.operands import (
    Ints,
    as_axes,
    as_ints,
    as_sizes,
    axis_of,
    expect,
    limit_product,
    limit_values,
    scalar,
    supported_if,
)
from tvm_ep.compiler.frontend.ops.registry import moves
from tvm_ep.compiler.ir import tensors
from tvm_ep.compiler.ir.expr import Expr, below, guarded, inside, lift, where
from tvm_ep.compiler.ir.graph import MOST_ELEMENTS, Tensor, current, sizes
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import Size, ceildiv, maximum, minimum, product, total
from tvm_ep.compiler.ir.tensors import broadcast_reader, compute, crop, replaced, window

_MOST_FUSED_PIECES = 4  # of a concatenation; with more, each is copied by a step of its own


@moves("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    target = list(as_sizes(shape, "shape"))
    inferred = []
    for axis, size in enumerate(target):
        is_kept = axis < x.rank and size == x.shape[axis]
        if is_kept or sizes().usually_at_least(size, 1 - allowzero):
            continue
        if sizes().at_least(size, 0):
            expect(axis < x.rank, f"size {axis} is 0, and the input has no such axis to copy")
            target[axis] = x.shape[axis]
        else:
            sizes().require(size, -1, "a size is below -1")
            inferred.append(axis)
    expect(len(inferred) <= 1, "more than one size is -1")
    limit_product([size for axis, size in enumerate(target) if axis not in inferred])
    for axis in inferred:
        target[axis] = _missing_size(x.shape, replaced(target, axis))
    sizes().same(x.size, product(target), "the element counts before and after")
    return tensors.reshape(x, target)


def _missing_size(old: Sequence[Size], known: Sequence[Size]) -> Size:
    """The size that a Reshape's -1 stands for.

    Sizes on both sides cancel first, so that an empty batch has the same answer as any other.
    """
    left, divisors = list(old), []
    for size in known:
        if size in left:
            left.remove(size)
        else:
            divisors.append(size)
    sizes().require(product(divisors), 1, "the -1 cannot be inferred beside a size of 0")
    return product(left) // product(divisors)


@moves("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    expect(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return tensors.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@moves("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    gone = () if axes is None else as_axes(axes, x.rank)
    if not gone:
        gone = tuple(a for a, n in enumerate(x.shape) if sizes().fixed(n, "which sizes are 1") == 1)
    for axis in gone:
        sizes().same(x.shape[axis], 1, "the squeezed size and 1")
    return tensors.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


@moves("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    rank = x.rank + len(as_ints(axes, "list of axes"))
    added, old = as_axes(axes, rank), iter(x.shape)
    expect(len(set(added)) == len(added), "an axis is repeated")
    return tensors.reshape(x, [1 if axis in added else next(old) for axis in range(rank)])


@moves("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = range(x.rank)[::-1] if perm is None else perm
    expect(sorted(order) == list(range(x.rank)), f"perm does not fit rank {x.rank}")
    return tensors.transpose(x, order)


@moves("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    full = sizes().broadcast(x.shape, as_shape(shape))
    limit_product(full)
    read = broadcast_reader(x, full)
    return x if full == x.shape else compute(full, lambda *index: read(index))


@moves("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = as_shape(repeats)
    expect(len(counts) == x.rank, "there is not one count for each axis")
    limit_product((*x.shape, *counts))
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    return compute(shape, lambda *index: x[[i % n for i, n in zip(index, x.shape, strict=True)]])


@moves("Concat")
def concat(*pieces: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, pieces[0].rank)
    expect(len({piece.rank for piece in pieces}) == 1, "the inputs' ranks differ")
    others = [replaced(piece.shape, axis) for piece in pieces]
    if not all(sizes().usually_equal(others[0], each) for each in others):
        # ORT does not mind the other sizes of an empty piece, such as a cache before its first use.
        pieces = tuple(p for p in pieces if sizes().usually_at_least(p.shape[axis], 1)) or pieces
    shape = list(pieces[0].shape)
    for piece in pieces[1:]:
        for other in set(range(len(shape))) - {axis}:
            shape[other] = sizes().same(shape[other], piece.shape[other], "the inputs' other sizes")
    pieces = tuple(piece for piece in pieces if piece.shape[axis] != 0) or pieces[:1]
    starts = [0, *itertools.accumulate(piece.shape[axis] for piece in pieces)]
    whole = replaced(shape, axis, starts[-1])
    if len(pieces) > _MOST_FUSED_PIECES and any(piece.content is None for piece in pieces):
        result = Tensor(whole, pieces[0].dtype)
        for piece, start in zip(pieces, starts, strict=False):
            at = tensors.new_index(replaced(shape, axis, piece.shape[axis]))
            place = result[replaced(at, axis, at[axis] + start)]
            current().add(Loops(place, piece[at], tensors.axes_in(at)))
        return result

    def among(first: int, end: int, index: Sequence[Size]) -> Expr:
        if end - first == 1:
            return pieces[first][replaced(index, axis, index[axis] - starts[first])]
        middle = (first + end) // 2
        halves = among(first, middle, index), among(middle, end, index)
        return guarded(below(index[axis], starts[middle]), *halves)

    return compute(whole, lambda *index: among(0, len(pieces), index))


@moves("Split")
def split_(
    x: Tensor,
    split: Ints | None = None,
    *,
    axis: int = 0,
    num_outputs: int = 0,
    outputs: Sequence[bool],
) -> list[Tensor]:
    axis, count = axis_of(axis, x.rank), len(outputs)
    size = x.shape[axis]
    lengths = list(as_sizes(split, "list of lengths")) if split is not None else []
    if not lengths:
        each = ceildiv(size, count)
        lengths = [each] * (count - 1) + [size - each * (count - 1) if num_outputs else each]
    expect(len(lengths) == count, "there is not one length for each output")
    limit_values(lengths, "a length")
    for length in lengths:
        sizes().require(length, 0, "a length is negative")
    sizes().same(total(lengths), size, "the sum of the lengths and the size of the axis")
    starts = [0, *itertools.accumulate(lengths)]
    return [crop(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@moves("Slice")
def slice_(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    begins, stops = as_sizes(starts, "list of starts"), as_sizes(ends, "list of ends")
    chosen = range(len(begins)) if axes is None else as_axes(axes, x.rank)
    strides = [1] * len(begins) if steps is None else as_ints(steps, "list of steps")
    counts = {len(begins), len(stops), len(chosen), len(set(chosen)), len(strides)}
    expect(len(counts) == 1 and len(begins) <= x.rank, "its lists differ in length")
    shape = list(x.shape)
    lines: list[tuple[Size, int]] = [(0, 1)] * x.rank
    for axis, begin, stop, stride in zip(chosen, begins, stops, strides, strict=True):
        expect(stride != 0, "a step is 0")
        size, stride = x.shape[axis], max(-MOST_ELEMENTS, min(stride, MOST_ELEMENTS))
        if stride > 0:
            first, last = _position(begin, size, 0, size), _position(stop, size, 0, size)
        else:
            stop = -MOST_ELEMENTS if _means_the_end(stop) else stop
            first, last = _position(begin, size, 0, size - 1), _position(stop, size, -1, size - 1)
        shape[axis] = maximum(ceildiv((last - first) * (1 if stride > 0 else -1), abs(stride)), 0)
        lines[axis] = first, stride
    return compute(shape, lambda *i: x[[a + j * b for j, (a, b) in zip(i, lines, strict=True)]])


def _means_the_end(stop: Size) -> bool:
    """Whether a Slice's end is the largest int32 or int64, which ORT reads so backwards too."""
    if not sizes().at_least(stop, 0):
        return False
    return any(sizes().are_equal(stop, (1 << bits) - 1) for bits in (31, 63))


def _position(index: Size, size: Size, low: Size, high: Size) -> Size:
    if isinstance(index, int) and abs(index) >= MOST_ELEMENTS:
        return high if index > 0 else minimum(low, high)
    if sizes().varies(index):  # so its sign cannot be assumed
        is_negative = minimum(maximum(-index, 0), 1)
    else:
        is_negative = int(not sizes().at_least(index, 0))
    return minimum(maximum(index + is_negative * size, low), high)


@moves("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    value: Tensor | float | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    amounts = as_sizes(pads, "list of pads")
    chosen = range(x.rank) if axes is None else as_axes(axes, x.rank)
    expect(len(amounts) == 2 * len(chosen), "there are not two pads for each axis")
    supported_if(mode in ("constant", "edge", "reflect", "wrap"), f"mode {mode} is not supported")
    limit_values(amounts, "a pad")
    before: list[Size] = [0] * x.rank
    shape = list(x.shape)
    for axis, front, back in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        sizes().require(x.shape[axis] + front + back, 0, "the pads remove more than there is")
        before[axis], shape[axis] = front, x.shape[axis] + front + back
        if mode != "constant" and (front != 0 or back != 0):
            # What is cut off is not reflected, wrapped or repeated.
            cut = maximum(-front, 0)
            kept = x.shape[axis] - cut - maximum(-back, 0)
            sizes().require(kept, 1, f"mode {mode} cannot pad an empty axis")
            x, before[axis] = crop(x, axis, cut, kept), front + cut
    limit_product(shape)
    if mode == "constant":
        filler = scalar(value) if isinstance(value, Tensor) and value.size != 0 else None
        filler = filler or lift(value if isinstance(value, float) else 0, x.dtype)
        return window(x, [-front for front in before], shape, filler)

    def source(i: Size, front: Size, size: Size, padded: Size) -> Size:
        if front == 0 and size == padded:
            return i
        if mode == "edge":
            return minimum(maximum(i - front, 0), size - 1)
        if mode == "wrap":
            return (i - front) % size
        period = maximum(2 * size - 2, 1)
        return minimum((i - front) % period, period - (i - front) % period)

    def element(*index: Size) -> Expr:
        at, last = list(map(source, index, before, x.shape, shape)), index[-1] - before[-1]
        return guarded(inside([last], x.shape[-1:]), x[(*at[:-1], last)], x[at])  # no gather

    return compute(shape, element) if x.rank else x


@moves("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Ints | None = None) -> Tensor:
    starts: list[Size] = [0] * x.rank
    full = list(x.shape)
    chosen = range(x.rank) if axes is None else as_axes(axes, x.rank)
    for axis, size in zip(chosen, as_shape(shape), strict=True):
        excess = x.shape[axis] - size
        starts[axis], full[axis] = maximum(excess, 0) // 2 - maximum(-excess, 0) // 2, size
    return window(x, starts, full)


@moves("Trilu", "com.microsoft.Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    expect(x.rank >= 2, "the input is not a matrix")
    diagonal = scalar(k) if k else lift(0)

    def element(*index: Size) -> Expr:
        distance = lift(index[-1] - index[-2])
        return where(distance >= diagonal if upper else distance <= diagonal, x[index], 0)

    return compute(x.shape, element)


def _quotient(size: Size, divisor: int, what: str) -> Size:
    sizes().same(size // divisor * divisor, size, f"{what} and a multiple of {divisor}")
    return size // divisor


@moves("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    n, depth, height, width = x.shape
    c, b = _quotient(depth, blocksize**2, "the channels"), blocksize
    split = (b, b, c) if mode == "DCR" else (c, b, b)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    moved = tensors.transpose(tensors.reshape(x, (n, *split, height, width)), order)
    return tensors.reshape(moved, (n, c, height * b, width * b))


@moves("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    n, c, *image = x.shape
    height, width = (_quotient(size, blocksize, "the image's size") for size in image)
    split = tensors.reshape(x, (n, c, height, blocksize, width, blocksize))
    moved = tensors.transpose(split, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return tensors.reshape(moved, (n, c * blocksize**2, height, width))
