"""The steps at which ORT's kernels are much faster than ours."""

from tvm_ep.compiler.cpu.convolution.planar_phases import can_convolve
from tvm_ep.compiler.ir.computation import Computation
from tvm_ep.compiler.ir.expr import Load, Operation
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.products import TransposedConvolution
from tvm_ep.compiler.ir.sizes import typical
from tvm_ep.compiler.ir.trees import TreeEnsemble

_WORTH_A_PARTITION = 1024  # elements
_FEW_GROUPS = 16


def reason_to_decline(computation: Computation) -> str:
    match computation:
        case TransposedConvolution(weights=w, windows=windows, groups=groups):
            is_depthwise = groups >= _FEW_GROUPS and w.shape[:2] == (groups, 1)
            if is_depthwise and not can_convolve(windows):
                return "ORT is faster when it is depthwise, with gaps between its taps"
        case TreeEnsemble(forest=forest) if forest.is_sparse:
            return "ORT is faster when a row passes few of the columns that the trees test"
        case Loops() if typical(computation.result.size) >= _WORTH_A_PARTITION:
            match computation.value:
                case Operation("tanh", (Load(),), dtype="float64"):
                    return "ORT is faster in float64"
                case Operation("rem", is_float=True):
                    return "ORT is faster at a float's remainder"
    return ""
