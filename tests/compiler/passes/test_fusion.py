"""What a framework spells out in many nodes runs as one kernel."""

import numpy as np
import pytest

from tests.support import check, parse, random

f32 = np.float32


def nodes_by_call(session):
    return [set(call.nodes) for call in session.report().calls]


def test_attention_with_a_scale_and_a_mask_is_one_kernel():
    model = parse(
        """g (float[b, 4, n, 16] q, float[b, 4, n, 16] k, float[b, 4, n, 16] v,
              float[b, 1, 1, n] mask) => (y) {
            kt = Transpose<perm=[0, 1, 3, 2]>(k)
            scores = MatMul(q, kt)  scaled = Div(scores, root)  masked = Add(scaled, mask)
            weights = Softmax(masked)
            y = MatMul(weights, v) }""",
        root=f32(4),
    )
    feeds = {name: random(2, 4, 19, 16) for name in "qkv"} | {"mask": random(2, 1, 1, 19)}
    (call,) = nodes_by_call(check(model, feeds))
    assert call >= {"scores", "scaled", "masked", "weights", "y"}


@pytest.mark.parametrize(("queries", "keys"), [(1, "n"), (1, 40), (2, "n"), (1, 1)])
def test_attention_with_a_fixed_count_of_queries_is_one_kernel(queries, keys):
    model = parse(
        f"""g (float[2, 4, {queries}, 16] q, float[2, 4, {keys}, 16] k, float[2, 4, {keys}, 16] v)
              => (y) {{
            turned = Transpose<perm=[0, 1, 3, 2]>(k)  products = MatMul(q, turned)
            scores = Mul(products, scale)  weights = Softmax(scores)  y = MatMul(weights, v) }}""",
        scale=np.float32(0.25),
    )
    count = 77 if keys == "n" else keys
    feeds = {"q": random(2, 4, queries, 16)} | {name: random(2, 4, count, 16) for name in "kv"}
    assert len(nodes_by_call(check(model, feeds))) == 1


def test_a_layer_norm_is_one_kernel():
    model = parse(
        """g (float[n, 70] x) => (y) {
            mean = ReduceMean<axes=[-1]>(x)  centred = Sub(x, mean)
            squared = Pow(centred, two)  variance = ReduceMean<axes=[-1]>(squared)
            padded = Add(variance, epsilon)  spread = Sqrt(padded)  unit = Div(centred, spread)
            scaled = Mul(unit, gain)  y = Add(scaled, bias) }""",
        opset=13,
        two=f32(2),
        epsilon=f32(1e-5),
        gain=random(70),
        bias=random(70),
    )
    assert len(nodes_by_call(check(model, {"x": random(5, 70)}))) == 1


GELU = "a = Div(h, root) e = Erf(a) s = Add(e, one) p = Mul(h, s) y = Mul(p, half)"
GELU_CONSTANTS = {"root": f32(2**0.5), "one": f32(1), "half": f32(0.5)}


def test_gelu_is_one_kernel():
    model = parse(f"g (float[n, 70] h) => (y) {{ {GELU} }}", **GELU_CONSTANTS)
    assert len(nodes_by_call(check(model, {"h": random(5, 70)}))) == 1


def test_a_bias_and_gelu_join_the_product_before_them():
    text = f"g (float[b, n, 24] x) => (y) {{ m = MatMul(x, w) h = Add(m, bias) {GELU} }}"
    model = parse(text, w=random(24, 70), bias=random(70), **GELU_CONSTANTS)
    assert len(nodes_by_call(check(model, {"x": random(2, 5, 24)}))) == 1


def test_a_residual_and_relu_join_the_convolution_before_them():
    model = parse(
        """g (float[n, 16, 9, 9] x) => (y) {
            a = Conv(x, w)  b = Conv(a, w)  sum = Add(a, b)  y = Relu(sum) }""",
        w=random(16, 16, 1, 1),
    )
    calls = nodes_by_call(check(model, {"x": random(2, 16, 9, 9)}))
    assert any(call >= {"b", "sum"} for call in calls)


def test_a_value_inside_a_fusion_is_still_written_if_it_is_an_output(executor):
    model = parse(
        """g (float[n, 8] q, float[8, m] k, float[m, 8] v) => (scores, weights, y, z) {
            scores = MatMul(q, k)  weights = Softmax(scores)  y = MatMul(weights, v)
            z = Relu(y) }"""
    )
    check(model, {"q": random(5, 8), "k": random(8, 7), "v": random(7, 8)}, executor=executor)


@pytest.mark.parametrize("start", ["Neg(x)", "MatMul(x, w)"])
def test_a_long_chain_of_polynomials_compiles(start):
    links = " ".join(f"b{i} = Tanh(a{i})  a{i + 1} = Add(b{i}, a{i})" for i in range(90))
    model = parse(f"g (float[n, 9] x) => (a90) {{ a0 = {start}  {links} }}", w=random(9, 9))
    check(model, {"x": random(3, 9)})


def test_a_sum_of_hundreds_of_inputs_compiles():
    check(parse(f"g (float[n] x) => (y) {{ y = Sum({', '.join('x' * 500)}) }}"), {"x": random(3)})


def test_the_indices_of_a_chain_of_reshapes_do_not_explode():
    link = "b{0} = Transpose<perm=[1, 2, 0]>(a{0})  a{1} = Reshape(b{0}, shape)"
    links = " ".join(link.format(i, i + 1) for i in range(14))
    model = parse(f"g (float[p, q, r] a0) => (a14) {{ shape = Shape(a0)  {links} }}")
    check(model, {"a0": random(3, 4, 5)}, exact=True)
