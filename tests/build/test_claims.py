"""What is left to ORT although we could run it."""

import numpy as np
import pytest

from tests.support import parse, random, tvm_session

QUANTISED = """g (float[n, 32] x) => (z) {{
    q = {0}QuantizeLinear(x, scale, zero)
    a = {0}DequantizeLinear(q, scale, zero)  w = {0}DequantizeLinear(codes, scale)
    m = MatMul(a, w)
    mq = {0}QuantizeLinear(m, scale, zero)
    y = {0}DequantizeLinear(mq, scale, zero)  z = Tanh(y) }}"""


def left_to_ort(model, **options):
    report = tvm_session(model, fallback=True, **options).report()
    return {node.name: node.reason for node in report.fallbacks}


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
@pytest.mark.parametrize("excluded", ["w", "m", "mq"])
def test_a_group_that_ort_fuses_is_left_whole(domain, excluded):
    weights = {"scale": np.float32(0.1), "zero": np.uint8(128)}
    model = parse(QUANTISED.format(domain), codes=random(32, 8, dtype="int8"), **weights)
    for node in model.graph.node:
        node.name = node.output[0]
    reasons = left_to_ort(model, exclude_ops=excluded)
    assert reasons.keys() >= {"a", "w", "m", "mq"}
    assert "z" not in reasons
    assert "ORT fuses it" in reasons["m"] or excluded == "m"


def test_an_activation_between_orts_convolutions_stays_with_them():
    text = "g (float[1, 32, 28, 28] x) => (y) { a = Conv(x, w)  b = Relu(a)  y = Conv(b, w) }"
    reasons = left_to_ort(parse(text, w=random(32, 32, 1, 1)), exclude_ops="Conv")
    assert any("more than it saves" in reason for reason in reasons.values())
