"""Guesses the types of a declined node's results, so that the nodes after it can be lowered.

ORT's own inference often loses the rank. A wrong guess costs a compile and no more, since the
ranks and sizes of a partition's inputs are guarded.
"""

import logging
from collections.abc import Callable, Sequence

import onnx

from tvm_ep.compiler.frontend.nesting import operands
from tvm_ep.compiler.frontend.result_shapes import Dims, result_shapes
from tvm_ep.compiler.frontend.signature import has_rank, known_integers

_log = logging.getLogger(__name__)

_INVENTED = "unk__"  # how ONNX's inference starts a name of its own


def infer_results(
    node: onnx.NodeProto,
    describe: Callable[[str], onnx.ValueInfoProto],
    opsets: Sequence[onnx.OperatorSetIdProto],
) -> tuple[dict[str, onnx.TypeProto], set[str]]:
    """The type of each output, and the outputs whose rank is only a guess.

    `describe` gives what is known or declared of any value.
    """
    inferred = _by_onnx(node, describe, opsets)
    given = [describe(name).type for name in node.input]
    ruled = result_shapes(node, list(map(_dims, given)))
    results, guessed = {}, set()
    for number, name in enumerate(node.output):
        if not name:
            continue
        kind = results[name] = _merged(inferred.get(name), describe(name).type)
        if not kind.HasField("tensor_type"):
            continue
        if number < len(ruled) and not (has_rank(kind) and node.domain == ""):
            _impose(kind, ruled[number])
        elif not has_rank(kind):
            _borrow_rank(kind, _look_alikes(node, number, given))
            guessed.add(name)
    return results, guessed


def _dims(kind: onnx.TypeProto) -> Dims | None:
    dims = kind.tensor_type.shape.dim
    return (
        [d.dim_value if d.HasField("dim_value") else None for d in dims] if has_rank(kind) else None
    )


def _impose(kind: onnx.TypeProto, dims: Dims) -> None:
    """Gives a type those dimensions. What was inferred stays, if it has the right rank."""
    if not has_rank(kind) or len(kind.tensor_type.shape.dim) != len(dims):
        kind.CopyFrom(onnx.helper.make_tensor_type_proto(kind.tensor_type.elem_type, dims))
    for dim, size in zip(kind.tensor_type.shape.dim, dims, strict=True):
        if size is not None and not dim.HasField("dim_value"):
            dim.dim_value = size


def _by_onnx(
    node: onnx.NodeProto,
    describe: Callable[[str], onnx.ValueInfoProto],
    opsets: Sequence[onnx.OperatorSetIdProto],
) -> dict[str, onnx.TypeProto]:
    model = onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=opsets)
    graph = model.graph
    graph.node.append(node)
    graph.input.extend(map(describe, dict.fromkeys(operands(node))))
    for info in graph.input:
        if (values := known_integers(info)) is not None:  # such as axes
            graph.initializer.append(onnx.numpy_helper.from_array(values, info.name))
    if node.op_type == "Loop":  # ONNX does not tell the body what the carried values look like
        body = graph.node[0].attribute[0].g
        for info, name in zip(body.input[2:], node.input[2:], strict=False):
            _borrow_rank(info.type, [describe(name).type])
    try:
        graph = onnx.shape_inference.infer_shapes(model).graph
    except Exception:  # an invalid node is ORT's to report
        _log.debug("could not infer the results of %s", node.name, exc_info=True)
    return {info.name: info.type for info in graph.value_info if info.type.WhichOneof("value")}


def _merged(inferred: onnx.TypeProto | None, declared: onnx.TypeProto) -> onnx.TypeProto:
    """The inferred type, with its gaps filled from the declared one."""
    if inferred is None or (has_rank(declared) and not has_rank(inferred)):
        inferred = declared
    kind = onnx.TypeProto()
    kind.CopyFrom(inferred)
    ours, theirs = (each.tensor_type.shape.dim for each in (kind, declared))
    for axis, dim in enumerate(ours):
        # Some of ONNX's rules compute with a free size as if it were 0.
        if dim.dim_param.startswith(_INVENTED) or not (dim.dim_param or dim.dim_value):
            dim.Clear()
            if len(ours) == len(theirs):
                dim.CopyFrom(theirs[axis])
    return kind


def _look_alikes(
    node: onnx.NodeProto, number: int, given: Sequence[onnx.TypeProto]
) -> Sequence[onnx.TypeProto]:
    """The types whose rank that output is most likely to share."""
    if node.op_type == "Loop":
        carried = given[2:]
        return carried[number : number + 1] or list(map(_stacked, filter(has_rank, carried)))
    if node.op_type == "If":
        return [branch.g.output[number].type for branch in node.attribute]
    return given[:1]


def _stacked(kind: onnx.TypeProto) -> onnx.TypeProto:
    free = [None] * (len(kind.tensor_type.shape.dim) + 1)
    return onnx.helper.make_tensor_type_proto(kind.tensor_type.elem_type, free)


def _borrow_rank(kind: onnx.TypeProto, others: Sequence[onnx.TypeProto]) -> None:
    other = next(filter(has_rank, others), None)
    if other is not None and kind.HasField("tensor_type") and not has_rank(kind):
        free = [None] * len(other.tensor_type.shape.dim)
        kind.CopyFrom(onnx.helper.make_tensor_type_proto(kind.tensor_type.elem_type, free))
