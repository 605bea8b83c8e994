"""The ways in which a loop nest is vectorised, at sizes large enough to take each of them."""

import pytest

from tests.compiler.several_nodes import each
from tests.support import check, check_node, parse, random, strategies


def test_a_pool_of_channels_that_are_last_into_an_output():
    text = """g (float[n, h, w, 20] x) => (y) {
        t = Transpose<perm=[0, 3, 1, 2]>(x)
        y = MaxPool<kernel_shape=[3, 2], pads=[1, 1, 1, 0]>(t) }"""
    check(parse(text), {"x": random(2, 9, 21, 20)}, exact=True)


def test_operands_in_two_orders():
    nodes = ["Transpose<perm=[0, 2, 1]>(x)", "Add(y0, x)", "Relu(y0)"]
    check(each("float[2, 50, 50] x", nodes), {"x": random(2, 50, 50)}, exact=True)


@pytest.mark.parametrize("length", ["75", "n"])
def test_small_strides_and_reversal(length):
    nodes = [f"Slice(x, from{i}, to{i}, axis, by{i})" for i in range(4)]
    lines = (0, 999, 2), (1, 999, 3), (-1, -999, -1), (-2, -999, -4)
    lists = {
        f"{name}{i}": [value]
        for i, line in enumerate(lines)
        for name, value in zip(("from", "to", "by"), line, strict=True)
    }
    model = each(f"float[3, {length}] x", nodes, axis=[1], **lists)
    check(model, {"x": random(3, 75)}, exact=True)


def test_reductions_down_wide_columns():
    nodes = [f"{op}<keepdims=0>(x, axis)" for op in ("ReduceMean", "ReduceMax", "ReduceL2")]
    model = each("float[b, m, n] x", [*nodes, "ArgMin<axis=1>(x)"], axis=[1])
    runs = ({"x": random(*shape)} for shape in [(2, 43, 8300), (1, 5000, 3), (1, 1, 1)])
    assert strategies(check(model, *runs)).count("column reductions") >= 3


@pytest.mark.parametrize("shape", ["2, 333, 3", "2, n, 2"])
def test_rows_of_a_few_elements_share_a_vector(shape):
    columns = int(shape[-1])
    nodes = ["Softmax<axis=1>(x)", "Add(x, bias)", "Mul(x, weight)"]
    model = each(f"float[{shape}] x", nodes, bias=random(columns), weight=random(333, 1))
    assert "short rows" in strategies(check(model, {"x": random(2, 333, columns)}))


@pytest.mark.parametrize("columns", [1, 3])
def test_a_product_of_very_few_columns(columns):
    nodes = ["MatMul(a, b)", "MatMul(a, w)"]
    model = each(f"float[2, m, 100] a, float[2, 100, {columns}] b", nodes, w=random(100, columns))
    session = check(model, {"a": random(2, 9, 100), "b": random(2, 100, columns)})
    assert "packed" not in strategies(session)


def test_a_transposed_matrix_by_very_few_columns():
    check_node("Gemm", random(100, 77), random(100, 2), transA=1, symbolic=True)
