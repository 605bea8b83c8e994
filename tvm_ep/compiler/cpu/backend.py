"""The CPU backend: which algorithm, and then which kernel, each step gets."""

from functools import partial
from typing import Any

from tvm_ep.compiler.backend import Kernel, Schedule
from tvm_ep.compiler.cpu import byte_tables, recurrent, top_k, zero_points
from tvm_ep.compiler.cpu.attention import attention
from tvm_ep.compiler.cpu.attention.softmax import RowSoftmax
from tvm_ep.compiler.cpu.convolution import budget, by_size, channel_order, convolution, transposed
from tvm_ep.compiler.cpu.coupling import RowsInLanes
from tvm_ep.compiler.cpu.declining import reason_to_decline
from tvm_ep.compiler.cpu.linear_attention import StripsThroughTime
from tvm_ep.compiler.cpu.loops import loops
from tvm_ep.compiler.cpu.loops.serial import SerialCheck, SerialUpdate
from tvm_ep.compiler.cpu.matmul import matmul
from tvm_ep.compiler.cpu.matmul.experts import multiply_by_experts
from tvm_ep.compiler.cpu.state import CopyUnlessInPlace, RowCopy
from tvm_ep.compiler.cpu.target import current_target
from tvm_ep.compiler.cpu.trees.trees import MasksOrWalks
from tvm_ep.compiler.ir.attention import Attention, Softmax
from tvm_ep.compiler.ir.computation import Computation
from tvm_ep.compiler.ir.coupling import Coupling
from tvm_ep.compiler.ir.experts import ExpertMatMul
from tvm_ep.compiler.ir.graph import Graph, Tensor, TensorOperation
from tvm_ep.compiler.ir.linear_attention import LinearAttention
from tvm_ep.compiler.ir.loops import Check, Loops, Update
from tvm_ep.compiler.ir.products import Convolution, Exact, MatMul, TransposedConvolution
from tvm_ep.compiler.ir.quantised import BlockedMatMul
from tvm_ep.compiler.ir.recurrence import Recurrence
from tvm_ep.compiler.ir.state import CarryOver, StoreRows
from tvm_ep.compiler.ir.term import parts
from tvm_ep.compiler.ir.top_k import TopK
from tvm_ep.compiler.ir.trees import TreeEnsemble

_ONLY_SCHEDULES: dict[type[Computation], Schedule[Any]] = {
    Check: SerialCheck(),
    Coupling: RowsInLanes(),
    LinearAttention: StripsThroughTime(),
    Softmax: RowSoftmax(),
    StoreRows: RowCopy(),
    TreeEnsemble: MasksOrWalks(),
    Update: SerialUpdate(),
}


class CpuBackend:
    def decline(self, computation: Computation) -> str:
        return reason_to_decline(computation)

    def choose_algorithms(self, graph: Graph) -> None:
        if current_target().can_look_up_bytes:
            byte_tables.tabulate(graph)
        planar = channel_order.planar_steps(graph, current_target())
        planar = by_size.branch_on_size(graph, planar, current_target())
        largest_tiles = budget.largest_tiles(graph, planar)
        for step in graph.rebuilding():
            match step.computation:
                case Convolution() | TransposedConvolution() as conv if step in planar:
                    graph.define(conv.result, channel_order.in_planes, conv)
                case TensorOperation() as operation:
                    make = partial(_by_algorithm, largest_tile=largest_tiles.get(step, 4))
                    graph.define(operation.result, make, operation)
                case Attention() as attending:
                    graph.add(*parts(attention.kernel_for(attending)))
                case Recurrence() as layer:
                    graph.add(*parts(recurrent.kernel_for(layer)))
                case _:
                    graph.steps.append(step)

    def kernel_for(self, computation: Computation) -> Kernel:
        match computation:
            case CarryOver():
                return Kernel(computation, CopyUnlessInPlace(loops.untuned_kernel_for(computation)))
            case Loops():
                return loops.kernel_for(computation)
            case TopK():
                return top_k.kernel_for(computation)
        return Kernel(computation, _ONLY_SCHEDULES[type(computation)])


def _by_algorithm(operation: TensorOperation, largest_tile: int) -> Tensor:
    shape = operation.result.shape
    match operation:
        case MatMul(left=a, right=b, exact=None, needed_rows=needed):
            return matmul.multiply(a, b, shape, needed)
        case MatMul(left=a, right=b, exact=Exact() as exact):
            return zero_points.multiply(a, b, exact, shape)
        case BlockedMatMul(left=a, weights=weights):
            return matmul.multiply_blocked(a, weights, shape)
        case ExpertMatMul():
            return multiply_by_experts(operation)
        case Convolution(image=x, weights=w, windows=windows, groups=groups, exact=None):
            return convolution.convolve(x, w, windows, groups, largest_tile=largest_tile)
        case Convolution(
            image=x, weights=w, windows=windows, groups=groups, exact=Exact() as exact
        ):
            return zero_points.convolve(x, w, exact, windows, groups)
        case TransposedConvolution(image=x, weights=w, windows=windows, groups=groups):
            return transposed.convolve(x, w, windows, groups)
    raise NotImplementedError(type(operation).__name__)
