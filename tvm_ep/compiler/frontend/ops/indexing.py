"""Operators that take their indices from data. A bad index fails the run, and touches nothing."""

from collections.abc import Callable, Sequence

from tvm_ep.compiler.frontend.ops.operands import axis_of, expect, expect_shape, supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers, moves
from tvm_ep.compiler.frontend.signature import ANY
from tvm_ep.compiler.ir.expr import Expr, apply, as_index, clamp, lift, where
from tvm_ep.compiler.ir.graph import Tensor, current, sizes
from tvm_ep.compiler.ir.loops import Update
from tvm_ep.compiler.ir.sizes import Shape, Size, minimum, product, ravel, unravel
from tvm_ep.compiler.ir.state import carried_over, overwrite
from tvm_ep.compiler.ir.tensors import (
    as_float16,
    axes_in,
    cast,
    check,
    compute,
    crop,
    new_index,
    replaced,
)

Lookup = Callable[[Sequence[Size]], Size]


def checked(indices: Tensor, size: Size) -> Lookup:
    """Reads indices into an axis of that size. Negative ones count from its end."""
    if (
        indices.size == 1
        and indices.content is not None
        and isinstance(indices.content.item(), int)
    ):
        known: int = indices.content.item()
        sizes().require(size, max(known + 1, -known), f"index {known} is out of range")
        return lambda _: known if known >= 0 else known + size
    sizes().require(size, minimum(indices.size, 1), "it indexes an empty axis")

    def is_bad(index: Expr) -> Expr:
        return (index.astype("int64") < -size) | (index.astype("int64") >= size)

    def lookup(position: Sequence[Size]) -> Size:
        index = indices[position].astype("int64")
        return as_index(clamp(where(index < 0, index + size, index), 0, size - 1))

    limit = f" for a size of {size}" if isinstance(size, int) else ""
    check(indices, is_bad, "index {value} is out of range" + limit)
    return lookup


@lowers("Gather", dtypes=ANY, widens=False)
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    lookup, end = checked(indices, x.shape[axis]), axis + indices.rank
    shape = replaced(x.shape, axis, *indices.shape)
    return compute(shape, lambda *i: x[(*i[:axis], lookup(i[axis:end]), *i[end:])])


def _along(x: Tensor, indices: Tensor, axis: int) -> Callable[[Shape], Shape]:
    axis = axis_of(axis, x.rank)
    expect(indices.rank == x.rank, "the ranks of the data and the indices differ")
    for other in set(range(x.rank)) - {axis}:
        sizes().require(
            x.shape[other], indices.shape[other], "the indices are larger than the data"
        )
    lookup = checked(indices, x.shape[axis])
    return lambda index: replaced(index, axis, lookup(index))


@lowers("GatherElements", dtypes=ANY, widens=False)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    place = _along(x, indices, axis)
    return compute(indices.shape, lambda *index: x[place(index)])


def _by_tuples(x: Tensor, indices: Tensor, batch: int) -> tuple[Shape, Callable[[Shape], Shape]]:
    """The shape of the slices that tuples of coordinates pick, and where each element lies."""
    outer = indices.rank - 1
    depth = sizes().fixed(indices.shape[-1], "the length of an index")
    expect(batch <= outer and batch + depth <= x.rank, "an index is longer than the data's rank")
    is_paired = sizes().usually_equal(x.shape[:batch], indices.shape[:batch])
    batches, tuples = product(x.shape[:batch]), product(indices.shape[:-1])
    if not is_paired:  # ORT then deals the tuples out to the data's batches, in equal runs
        sizes().same(tuples // batches * batches, tuples, "the batch sizes")
    lookups = [checked(crop(indices, outer, k, 1), x.shape[batch + k]) for k in range(depth)]

    def place(index: Shape) -> Shape:
        number = ravel(index[:outer], indices.shape[:-1]) // (tuples // batches)
        first = index[:batch] if is_paired else unravel(number, x.shape[:batch])
        return (*first, *(look((*index[:outer], 0)) for look in lookups), *index[outer:])

    return (*indices.shape[:-1], *x.shape[batch + depth :]), place


@lowers("GatherND", "com.microsoft.GatherND", dtypes=ANY, widens=False)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    shape, place = _by_tuples(x, indices, batch_dims)
    return compute(shape, lambda *index: x[place(index)])


def _scatter(x: Tensor, updates: Tensor, place: Callable[[Shape], Shape], reduction: str) -> Tensor:
    supported_if(reduction in ("none", "add", "mul", "max", "min"), f"reduction {reduction}")
    if x.dtype == "float16" and reduction != "none":
        return as_float16(_scatter(cast(x, "float32"), cast(updates, "float32"), place, reduction))
    if x.dtype == "bool":
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    result, index = carried_over(x, x.shape), new_index(updates.shape)
    target = result[place(index)]
    value = updates[index] if reduction == "none" else apply(reduction, target, updates[index])
    current().add(Update(target, value, axes_in(index)))
    return result


@lowers("ScatterElements", "Scatter", dtypes=ANY, widens=False)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    expect_shape(updates, indices.shape, "the updates")
    return _scatter(x, updates, _along(x, indices, axis), reduction)


@lowers("ScatterND", dtypes=ANY, widens=False)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    shape, place = _by_tuples(x, indices, 0)
    expect_shape(updates, shape, "the updates")
    return _scatter(x, updates, place, reduction)


def checked_lengths(lengths: Tensor, batch: Size, duration: Size) -> Callable[[Size], Expr]:
    """Reads each sequence's length."""
    expect_shape(lengths, (batch,), "sequence_lens")

    def is_bad(length: Expr) -> Expr:
        return (length < 0) | (length.astype("int64") > duration)

    check(lengths, is_bad, "sequence_lens holds {value}, which is negative or too long")
    return lambda sequence: clamp(lengths[sequence].astype("int64"), 0, duration)


@moves("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    length_of = checked_lengths(lengths, x.shape[batch_axis], x.shape[time_axis])

    def element(*index: Size) -> Expr:
        time, length = lift(index[time_axis]), length_of(index[batch_axis])
        source = as_index(where(time < length, length - 1 - time, time))
        return x[replaced(index, time_axis, source)]

    return compute(x.shape, element)


@moves("TensorScatter")
def tensor_scatter(
    past: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = axis_of(axis, past.rank)
    room, count = past.shape[axis], update.shape[axis]
    expect(axis > 0, "the sequence axis is the batch axis")
    expect_shape(update, replaced(past.shape, axis, count), "the update")
    sizes().require(room, count, "the update is longer than the cache")
    if starts:
        expect_shape(starts, past.shape[:1], "write_indices")
        last = room - count if mode == "linear" else 1 << 62
        check(starts, lambda i: (i < 0) | (i > last), "write index {value} is out of range")

    def place(index: Shape) -> Shape:
        start = as_index(clamp(starts[index[0]], 0, last)) if starts else 0
        position = start + index[axis]
        return replaced(index, axis, position if mode == "linear" else position % room)

    cache = carried_over(past, past.shape)
    overwrite(cache, update, place)
    return cache
