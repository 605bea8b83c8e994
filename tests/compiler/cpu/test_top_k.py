import numpy as np
import pytest

from tests.compiler.fuzz.trial import AVX2
from tests.support import check, check_node, parse, random, strategies


def rows_of_every_kind(length, dtype):
    x = random(6, length, low=-100, high=100).astype(dtype)
    x[1], x[2], x[3] = np.sort(x[1]), np.sort(x[2])[::-1], 7
    x[4] = x[4] // 50
    x[5, ::32] += 20  # Its best all fall into one group.
    return x


@pytest.mark.parametrize(
    ("element", "dtype", "largest", "target"),
    [
        ("float", "float32", 1, ""),
        ("float", "float32", 0, AVX2),
        ("double", "float64", 1, AVX2),
        ("int64", "int64", 0, ""),
    ],
)
def test_any_k_of_any_row_keeps_the_first_of_equal_values(element, dtype, largest, target):
    model = parse(
        f"g ({element}[6, n] x, int64[1] k) => (y, i) {{ y, i = TopK<largest={largest}>(x, k) }}"
    )
    sizes = (1, 1), (5, 0), (33, 33), (65, 1), (1001, 50), (1001, 300), (3000, 3000), (9000, 700)
    runs = ({"x": rows_of_every_kind(n, dtype), "k": np.array([k])} for n, k in sizes)
    assert strategies(check(model, *runs, exact=True, target=target)) == ["threshold"]


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    ("repeats", "k", "strategy"), [(1, 10, "selection"), (60, 200, "threshold")]
)
def test_every_float_is_ranked(largest, repeats, k, strategy):
    x = np.float32([[0.0, -0.0, np.inf, -1e-40, -np.inf, 0.0, 3, -3, 1e-40, 3] * repeats])
    session = check_node("TopK", x, [k], largest=largest, outputs=2, exact=True)
    assert strategies(session) == [strategy]


def test_the_ends_of_the_integers_are_ranked():
    x = np.resize(np.int32([2**31 - 1, -(2**31), 0, 2**31 - 2]), (2, 700))
    check_node("TopK", x, [20], outputs=2, exact=True)
    check_node("TopK", x, [20], largest=0, outputs=2, exact=True)


def test_columns_are_turned_into_rows_first():
    session = check_node("TopK", random(700, 40), [9], axis=0, outputs=2, exact=True)
    assert strategies(session)[:2] == ["squares", "threshold"]
