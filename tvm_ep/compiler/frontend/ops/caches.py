"""The ways in which GroupQueryAttention keeps its keys and values between runs."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm_ep.compiler.frontend.ops.operands import expect, supported_if
from tvm_ep.compiler.ir.attention import Pieced
from tvm_ep.compiler.ir.expr import Expr, below, const, guarded, nearest_level
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.sizes import Shape, Size, maximum, minimum, product, round_up
from tvm_ep.compiler.ir.state import carried_over, overwrite, store_rows
from tvm_ep.compiler.ir.tensors import compute, replaced, reshape

BySequence = Callable[[Size], Size]


@dataclass(frozen=True)
class WholeCache:
    """A cache whose row i holds position i. Rows after the new ones are zeros, unless in place."""

    capacity: Size
    past: BySequence  # the number of earlier tokens

    def first_position(self, sequence: Size) -> Size:
        """The position in the sequence of the first row that attention reads."""
        return 0

    def append(self, old: Tensor, new: Tensor) -> tuple[Tensor | Pieced, Tensor]:
        """What attention reads, and the cache after this run."""
        shape = replaced(new.shape, 2, self.capacity)
        cache = carried_over(old, shape, lambda index: below(index[2], self.past(index[0])))
        overwrite(cache, new, lambda index: replaced(index, 2, self.past(index[0]) + index[2]))
        return cache, cache


@dataclass(frozen=True)
class SlidingCache:
    """A cache of the latest positions, from row 0 on. When full, it keeps a window's worth."""

    capacity: Size
    past: BySequence
    valid: BySequence  # the number of tokens after this run
    window: int

    def _evicted(self, length: Size) -> Size:
        at_once = maximum(self.capacity - self.window + 1, 1)
        return round_up(maximum(length - self.capacity, 0), at_once)

    def first_position(self, sequence: Size) -> Size:
        return self._evicted(self.past(sequence))

    def _old_rows(self, sequence: Size) -> Size:
        return self.past(sequence) - self.first_position(sequence)

    def append(self, old: Tensor, new: Tensor) -> tuple[Tensor | Pieced, Tensor]:
        """Attention reads the old cache and the new rows, since it may need what is evicted."""

        def element(index: Shape) -> Expr:
            row, count = index[2], self._old_rows(index[0])
            return guarded(below(row, count), old[index], new[replaced(index, 2, row - count)])

        def kept(sequence: Size) -> tuple[Size, Size, Size]:
            shift = self._evicted(self.valid(sequence)) - self.first_position(sequence)
            return 0, shift, maximum(self._old_rows(sequence) - shift, 0) * minimum(shift, 1)

        def added(sequence: Size) -> tuple[Size, Size, Size]:
            past, valid = self.past(sequence), self.valid(sequence)
            first = maximum(past, self._evicted(valid))
            count = maximum(minimum(valid, past + new.shape[2]) - first, 0)
            return first - self._evicted(valid), first - past, count

        cache = carried_over(old, old.shape, lambda i: below(i[2], self._old_rows(i[0])))
        store_rows(cache, cache, kept)
        store_rows(cache, new, added)
        return Pieced(replaced(old.shape, 2, self.capacity + new.shape[2]), element), cache


@dataclass(frozen=True)
class CacheLevels:
    """Keys or values that a cache holds as int8. Attention reads the levels as they lie.

    A scale does not change along the keys, so it goes on the queries, or on attention's result.
    """

    scales: Tensor  # [key head, feature], or one for all

    @staticmethod
    def of(scales: Tensor | None, kind: str, new: Tensor, name: str) -> "CacheLevels":
        supported_if(
            kind in ("PER_TENSOR", "PER_CHANNEL"), f"a cache of the kind {kind} is not supported"
        )
        expect(scales is not None and scales.dtype == "float32", f"it needs {name}, in float32")
        assert scales is not None
        shape = (new.shape[1], new.shape[3]) if kind == "PER_CHANNEL" else (1, 1)
        sizes().same(scales.size, product(shape), f"the actual and the expected size of {name}")
        return CacheLevels(reshape(scales, shape))

    def rounded(self, new: Tensor) -> Tensor:
        """The levels of [batch, key head, position, feature] rows."""
        zero = const(0, "int8")
        return compute(
            new.shape, lambda b, h, s, j: nearest_level(new[b, h, s, j] / self.scales[h, j], zero)
        )

    def scaled(self, x: Tensor) -> Tensor:
        """[batch, query head, position, feature] rows, times the scales of their key heads."""
        group = x.shape[1] // self.scales.shape[0]
        return compute(x.shape, lambda b, h, s, j: x[b, h, s, j] * self.scales[h // group, j])
