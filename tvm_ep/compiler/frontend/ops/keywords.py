"""The words that string attributes may hold. Any other is for ORT to judge."""

from typing import Any

from tvm_ep.compiler.ir.assumptions import UnsupportedError

_DIRECTIONS = ("forward", "reverse", "bidirectional")
_ORDERS = ("DCR", "CRD")
_INTERPOLATIONS = ("nearest", "linear", "cubic")
_KEYWORDS = {
    "auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    "approximate": ("none", "tanh"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "padding_mode": ("zeros", "border", "reflection"),
    "update_rule": ("linear", "gated", "delta", "gated_delta"),
    "CausalConvWithState.activation": ("none", "silu", "swish"),
    "GatedRMSNorm.activation": ("silu", "swish", "sigmoid"),
    "BitShift.direction": ("LEFT", "RIGHT"),
    "GRU.direction": _DIRECTIONS,
    "LSTM.direction": _DIRECTIONS,
    "RNN.direction": _DIRECTIONS,
    "DepthToSpace.mode": _ORDERS,
    "SpaceToDepth.mode": _ORDERS,
    "Resize.mode": _INTERPOLATIONS,
    "Upsample.mode": _INTERPOLATIONS,
    "TensorScatter.mode": ("linear", "circular"),
}


def checked_keywords(op_type: str, attributes: dict[str, Any]) -> dict[str, Any]:
    if attributes.get("auto_pad") == "":  # as ORT reads it
        attributes = attributes | {"auto_pad": "NOTSET"}
    for name, value in attributes.items():
        known = _KEYWORDS.get(f"{op_type}.{name}") or _KEYWORDS.get(name)
        if known and isinstance(value, str) and value not in known:
            raise UnsupportedError(f"{name} {value!r} is not supported")
    return attributes
