"""The CPU backend: which algorithm, and then which kernel, each step gets."""

from dataclasses import dataclass
from typing import Any

from tvm_ep.compiler.backend import Kernel, Knobs, Schedule, Scheduled
from tvm_ep.compiler.cpu import top_k, zero_points
from tvm_ep.compiler.cpu.attention.attention import BlockedAttention
from tvm_ep.compiler.cpu.attention.softmax import RowSoftmax
from tvm_ep.compiler.cpu.convolution import convolution
from tvm_ep.compiler.cpu.convolution.channel_order import use_planar_kernels
from tvm_ep.compiler.cpu.declining import reason_to_decline
from tvm_ep.compiler.cpu.kernel import TiledKernel
from tvm_ep.compiler.cpu.linear_attention import StripsThroughTime
from tvm_ep.compiler.cpu.loops import loops
from tvm_ep.compiler.cpu.loops.serial import SerialCheck, SerialUpdate
from tvm_ep.compiler.cpu.matmul import matmul
from tvm_ep.compiler.cpu.matmul.gemm import Gemm
from tvm_ep.compiler.cpu.matmul.streamed_gemm import streamed_if_better
from tvm_ep.compiler.cpu.recurrent import TimeLoop
from tvm_ep.compiler.cpu.state import CopyUnlessInPlace, RowCopy
from tvm_ep.compiler.cpu.target import resolve_target
from tvm_ep.compiler.ir.attention import Attention, Softmax
from tvm_ep.compiler.ir.computation import Computation
from tvm_ep.compiler.ir.graph import Graph, Tensor, TensorOperation
from tvm_ep.compiler.ir.linear_attention import LinearAttention
from tvm_ep.compiler.ir.loops import Check, Loops, Update
from tvm_ep.compiler.ir.products import Convolution, Exact, MatMul, TransposedConvolution
from tvm_ep.compiler.ir.quantised import BlockedMatMul
from tvm_ep.compiler.ir.recurrence import Recurrence
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.ir.state import CarryOver, StoreRows
from tvm_ep.compiler.ir.term import parts
from tvm_ep.compiler.ir.top_k import TopK

_KERNELS: dict[type[Computation], type[Kernel]] = {
    Attention: BlockedAttention,
    Recurrence: TimeLoop,
    Softmax: RowSoftmax,
}

_ONLY_SCHEDULES: dict[type[Computation], Schedule[Any]] = {
    Check: SerialCheck(),
    LinearAttention: StripsThroughTime(),
    StoreRows: RowCopy(),
    Update: SerialUpdate(),
}


@dataclass(frozen=True)
class _OwnSchedule(Schedule[Kernel]):
    strategy = "own"

    def work(self, computation: Kernel) -> Size:
        return _kernel_for(computation).work

    def emit(self, code: Any, computation: Kernel) -> None:
        computation.emit(code)


class CpuBackend:
    def decline(self, computation: Computation) -> str:
        return reason_to_decline(computation)

    def choose_algorithms(self, graph: Graph) -> None:
        use_planar_kernels(graph, resolve_target(graph.settings.target))
        for step in graph.rebuilding():
            if isinstance(step.computation, TensorOperation):
                graph.define(step.writes[0], _by_algorithm, step.computation)
            else:
                graph.steps.append(step)
        target, inputs = resolve_target(graph.settings.target), set(graph.inputs)
        for step in graph.rebuilding():
            if step.inverse and inputs.issuperset(step.reads):
                inputs.update(step.writes)
            if not isinstance(step.computation, (Kernel, *_KERNELS)):
                graph.steps.append(step)
                continue
            kernel = _kernel_for(step.computation)
            if isinstance(kernel, Gemm):
                kernel = streamed_if_better(kernel, inputs)
            if isinstance(kernel, TiledKernel):
                kernel = kernel.scheduled(target, Knobs.of(kernel.workload))
            graph.add(kernel, _OwnSchedule())

    def kernel_for(self, computation: Computation) -> Scheduled:
        match computation:
            case CarryOver():
                return Scheduled(
                    computation, CopyUnlessInPlace(loops.untuned_kernel_for(computation))
                )
            case Loops():
                return loops.kernel_for(computation)
            case TopK():
                return top_k.kernel_for(computation)
        return Scheduled(computation, _ONLY_SCHEDULES[type(computation)])


def _kernel_for(computation: Computation) -> Kernel:
    if isinstance(computation, Kernel):
        return computation
    return _KERNELS[type(computation)](*parts(computation))


def _by_algorithm(operation: TensorOperation) -> Tensor:
    shape = operation.result.shape
    match operation:
        case MatMul(left=a, right=b, exact=None):
            return matmul.multiply(a, b, shape)
        case MatMul(left=a, right=b, exact=Exact() as exact):
            return zero_points.multiply(a, b, exact, shape)
        case BlockedMatMul(left=a, weights=weights):
            return matmul.multiply_blocked(a, weights, shape)
        case Convolution(image=x, weights=w, windows=windows, groups=groups, exact=None):
            return convolution.convolve(x, w, windows, groups)
        case Convolution(
            image=x, weights=w, windows=windows, groups=groups, exact=Exact() as exact
        ):
            return zero_points.convolve(x, w, exact, windows, groups)
        case TransposedConvolution(image=x, weights=w, windows=windows, groups=groups):
            return convolution.convolve_transposed(x, w, windows, groups)
    raise NotImplementedError(type(operation).__name__)
