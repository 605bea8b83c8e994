import pytest

from tests.support import Weight, check, check_node, parse, random, strategies


@pytest.mark.parametrize(("is_transposed", "shape"), [(0, (301, 1100)), (1, (70, 1100))])
def test_a_large_matrix_that_is_an_input_is_not_copied(is_transposed, shape):
    depth = shape[is_transposed]
    model = parse(
        f"""g (float[n, {depth}] x, float{list(shape)} w) => (y) {{
            sums = Gemm<transB = {is_transposed}>(x, w)
            y = Relu(sums)
        }}"""
    )
    rows = 0, 1, 3, 4, 7, 12, 13, 300  # few of them read the matrix where it lies
    session = check(model, *({"x": random(n, depth), "w": random(*shape)} for n in rows))
    assert strategies(session) == ["streamed"]


def test_tasks_that_have_no_rows_to_share_end():
    check_node("MatMul", random(0, 300), Weight(random(300, 1100)), symbolic=True)


@pytest.mark.parametrize(("depth", "columns"), [(16, 1000), (100, 64), (128, 2100)])
def test_a_shallow_product_is_summed_in_its_result(depth, columns):
    model = parse(
        f"g (float[2, n, {depth}] x, float[2, {depth}, {columns}] w) => (y) {{ y = MatMul(x, w) }}"
    )
    w = random(2, depth, columns)
    check(model, *({"x": random(2, n, depth), "w": w} for n in (0, 3, 4, 13, 300)), threads=3)
