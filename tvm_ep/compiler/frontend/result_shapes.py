"""What ORT's kernels give where ONNX's inference is silent, and the first input is no guide.

A rule takes a node and its inputs' shapes, and gives its outputs' shapes. None is any size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx

Dims = list[int | None]
Rule = Callable[[onnx.NodeProto, Sequence[Any]], Sequence[Dims]]


def _free(rank: int) -> Dims:
    return [None] * rank


def _attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    found = (onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)


def _ranks(*ranks: int) -> Rule:
    return lambda node, shapes: list(map(_free, ranks))


def _widest(*positions: int) -> Rule:
    return lambda node, shapes: [_free(max(len(shapes[position]) for position in positions))]


def _one_more(node: onnx.NodeProto, shapes: Sequence[Any]) -> Sequence[Dims]:
    return [_free(len(shapes[0]) + 1)]


def _reduce(node: onnx.NodeProto, shapes: Sequence[Any]) -> Sequence[Dims]:
    """The rule for a reduction whose axes are an input."""
    return [_free(len(shapes[0]) - (0 if _attribute(node, "keepdims", 1) else shapes[1][0]))]


def _squeeze(node: onnx.NodeProto, shapes: Sequence[Any]) -> Sequence[Dims]:
    if len(shapes) > 1:
        return [_free(len(shapes[0]) - shapes[1][0])]
    return [[size for size in shapes[0] if size != 1]]


def _attention(node: onnx.NodeProto, shapes: Sequence[Any]) -> Sequence[Dims]:
    return [_free(len(shapes[0])), _free(4), _free(4), _free(4)]


def _regressor(targets: str) -> Rule:
    return lambda node, shapes: [[None, _attribute(node, targets, 1)]]


def _features(node: onnx.NodeProto, shapes: Sequence[Any]) -> Sequence[Dims]:
    return [[*(shapes[0][:-1] or [1]), None]]


def _in_domain(domain: str, rules: dict[str, Rule]) -> dict[tuple[str, str], Rule]:
    return {(domain, name): rule for names, rule in rules.items() for name in names.split()}


_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_STANDARD: dict[str, Rule] = {
    " ".join(f"Reduce{kind}" for kind in _REDUCTIONS.split()): _reduce,
    "Attention": _attention,
    "Squeeze": _squeeze,
    "Unsqueeze": lambda node, shapes: [_free(len(shapes[0]) + shapes[1][0])],
    "ConstantOfShape": lambda node, shapes: [_free(shapes[0][0])],
    "Reshape": lambda node, shapes: [_free(shapes[1][0])],
    "BlackmanWindow HammingWindow HannWindow Range": _ranks(1),
    "MelWeightMatrix": _ranks(2),
    "STFT": lambda node, shapes: [[None, None, None, 2]],
}
_CLASSIC: dict[str, Rule] = {
    "ArrayFeatureExtractor": _features,
    "CastMap DictVectorizer": lambda node, shapes: [[1, None]],
    "FeatureVectorizer": _ranks(2),
    "LinearClassifier SVMClassifier TreeEnsembleClassifier": _ranks(1, 2),
    "LinearRegressor": _regressor("targets"),
    "SVMRegressor": lambda node, shapes: [[None, 1]],
    "TreeEnsemble TreeEnsembleRegressor": _regressor("n_targets"),
}
_CONTRIB: dict[str, Rule] = {
    "Attention QAttention": _ranks(3, 5),
    "AttnLSTM DynamicQuantizeLSTM": _ranks(4, 3, 3),
    "BeamSearch WhisperBeamSearch": _ranks(3, 2, 4),
    "CDist DynamicTimeWarping GreedySearch Sampling": _ranks(2),
    "SparseToDenseMatMul WordConvEmbedding": _ranks(2),
    "CropAndResize": _ranks(4),
    "DecoderMaskedMultiHeadAttention GroupQueryAttention": _attention,
    "MultiHeadAttention SparseAttention": _attention,
    "DynamicQuantizeMatMul MatMulInteger16 MatMulIntegerToFloat": _widest(0, 1),
    "FusedMatMul TransposeMatMul": _widest(0, 1),
    "EmbedLayerNormalization QEmbedLayerNormalization": _ranks(3, 1, 3),
    "ExpandDims Tokenizer UnfoldTensor": _one_more,
    "GatherBlockQuantized": lambda node, shapes: [_free(len(shapes[0]) + len(shapes[1]) - 1)],
    "GatherND": lambda node, shapes: [_free(len(shapes[0]) + len(shapes[1]) - shapes[1][-1] - 1)],
    "QLinearAdd QLinearMul": _widest(0, 3),
    "QLinearConcat": _widest(2),
    "QLinearWhere": _widest(0, 1, 4),
    "Range": _ranks(1),
    "Unique": _ranks(1, 1, 1),
}
_RULES = (
    _in_domain("", _STANDARD)
    | _in_domain("ai.onnx.ml", _CLASSIC)
    | _in_domain("com.microsoft", _CONTRIB)
)


def result_shapes(node: onnx.NodeProto, shapes: Sequence[Dims | None]) -> Sequence[Dims]:
    """A node's output shapes, or none if it has no rule or the rule needs what is not known."""
    rule = _RULES.get((node.domain, node.op_type))
    try:
        return rule(node, shapes) if rule else ()
    except (TypeError, IndexError):
        return ()
