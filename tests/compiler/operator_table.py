"""Writes the tables in docs/operators.md: `python -m tests.compiler.operator_table`."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from tests.support import parse
from tvm_ep.compiler.frontend.analysis import analyse
from tvm_ep.compiler.frontend.ops.registry import OPERATORS
from tvm_ep.compiler.frontend.signature import ANY, FLOATS, INTEGERS, NUMBERS
from tvm_ep.compiler.pipeline import BACKEND

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"

_MARK = "<!-- Generated from here on, by `python -m tests.compiler.operator_table`. -->"
LISTED_OPSET = 28  # the newest that ORT loads
_TYPE_SETS = {ANY: "any", NUMBERS: "numbers", FLOATS: "floats", INTEGERS: "integers"}
_INPUTS = """float[n, 32, h, w] x, double[n, n] wide, float[4] floats, int64[1] number, bool flag,
    uint8[1, 1, 2, 2] u, float[1, 131, 1] signal"""
_WEIGHTS = {
    "kernel": np.ones((32, 1, 3, 3), "float32"),
    "odd": np.float32([1, 1, 0.7, 0.7]),
    "double": np.float32([1, 1, 2, 2]),
}
_BRANCHES = "then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Shape(x) }"

# Each is lowered, so the page shows the compiler's own reason.
_REFUSALS = {
    "Strings, bfloat16, and 8-bit and narrower floats and integers": "Cast<to=16>(x)",
    "Axes or steps that are inputs": "Unsqueeze(x, number)",
    "`Squeeze` with no axes, of free sizes": "Squeeze(x)",
    "`Resize` by scales that are inputs": 'Resize(x, "", floats)',
    "`Resize` of a free size, by a scale that float32 rounds": 'Resize(x, "", odd)',
    "Linear or cubic `Resize` of integers": 'Resize<mode="linear">(u, "", double)',
    "Cubic `GridSample`": 'GridSample<mode="cubic">(x, x)',
    "`DFT` or `STFT` of a free length": "DFT(x)",
    "`DFT` or `STFT` of over 32,768 points, or with a prime factor over 128": "DFT(signal)",
    "Dilated depthwise `ConvTranspose`": "ConvTranspose<group=32, dilations=[2, 2]>(x, kernel)",
    "`Tanh` of large float64 tensors": "Tanh(wide)",
    "`Mod` of large float tensors": "Mod<fmod=1>(x, x)",
    "`auto_pad` with dilation": 'Conv<auto_pad="SAME_UPPER", dilations=[2, 2]>(x, kernel)',
    "`auto_pad` with a stride far longer than the kernel": (
        'AveragePool<auto_pad="SAME_UPPER", kernel_shape=[1, 1], strides=[9, 9]>(x)'
    ),
    "`Dropout` that may be training": 'Dropout(x, "", flag)',
    "`BatchNormalization` in training": "BatchNormalization<training_mode=1>(x)",
    "`If` whose sides differ in rank; they run on TVM": f"If<{_BRANCHES}>(flag)",
}


def _table(*rows):
    head, *body = ("| " + " | ".join(row) + " |" for row in rows)
    return "\n".join((head, "|---" * len(rows[0]) + "|", *body))


def _supported():
    groups = defaultdict(list)
    for name, operator in sorted(OPERATORS.items()):
        if name.startswith("tvm_ep."):  # no model holds those
            continue
        family = operator.function.__module__.rpartition(".")[2]
        types = _TYPE_SETS.get(operator.dtypes) or ", ".join(operator.dtypes)
        groups[family, types].append(name)
    rows = ((*key, ", ".join(names)) for key, names in sorted(groups.items()))
    return _table(("Family", "Types of the first input", "Operators"), *rows)


def _reason(node):
    (verdict,) = analyse(parse(f"g ({_INPUTS}) => (y) {{ y = {node} }}", **_WEIGHTS)).verdicts
    reason = verdict.reason or "".join(map(BACKEND.decline, verdict.computations))
    assert reason, f"{node} no longer falls back"
    return reason


def _is_standard(name):
    """ORT also has experimental operators in ONNX's domain."""
    return onnx.defs.has(name)


def _missing():
    schemas = get_all_operator_schema()
    names = {
        each.name for each in schemas if not each.domain and each.since_version <= LISTED_OPSET
    }
    return ", ".join(sorted(filter(_is_standard, names - OPERATORS.keys())))


def newest_opset():
    """Of the installed ORT."""
    return max(each.since_version for each in get_all_operator_schema() if not each.domain)


def current_page():
    refusals = ((case, _reason(node)) for case, node in _REFUSALS.items())
    parts = [
        PAGE.read_text().partition(_MARK)[0] + _MARK,
        "## Supported operators",
        _supported(),
        "## Forms that fall back",
        _table(("Form", "The reason in the report"), *refusals),
        "## Operators that fall back",
        "Those of other domains that are not listed above, and these of ONNX's, up to opset "
        f"{LISTED_OPSET}. "
        "Where ORT expands one into simpler operators, those run on TVM.",
        _missing() + ".",
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page())
