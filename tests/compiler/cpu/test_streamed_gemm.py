import pytest

from tests.support import Weight, check, check_node, parse, random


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
    assert len(session.report().calls) == 1


def test_tasks_that_have_no_rows_to_share_end():
    check_node("MatMul", random(0, 300), Weight(random(300, 1100)), symbolic=True)
