"""Transpositions, at every kind of size that has squares of its own."""

import itertools

import pytest

from tests.compiler.fuzz.trial import AVX2, SSE2
from tests.support import check, check_node, node_model, parse, random, strategies

SIDES = (0, 1, 3, 4, 7, 8, 13, 16, 37, 131, 300)


@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        *((dtype, "") for dtype in ("bool", "uint8", "float16", "float32", "int64")),
        ("uint8", SSE2),
        ("float32", AVX2),
        ("int64", AVX2),
    ],
)
def test_free_sides_of_any_length(dtype, target):
    model, feeds = node_model(
        "Transpose", random(2, 5, 6, dtype=dtype), perm=[0, 2, 1], symbolic=True
    )
    (name,) = feeds
    runs = [{name: random(2, *sides, dtype=dtype)} for sides in itertools.product(SIDES, SIDES)]
    assert strategies(check(model, *runs, exact=True, threads=3, target=target)) == ["squares"]


@pytest.mark.parametrize("sides", [(4, 900), (900, 4), (10, 900), (56, 56), (300, 517)])
def test_fixed_sides(sides):
    session = check_node("Transpose", random(2, *sides), perm=[0, 2, 1], exact=True)
    assert strategies(session) == ["short rows" if sides[0] == 4 else "squares"]


def test_a_computed_value_with_free_sides():
    text = """g (float[n, h, w] x) => (y) {
        t = Transpose<perm=[0, 2, 1]>(x)
        y = Neg(t) }"""
    runs = [{"x": random(2, *sides)} for sides in itertools.product(SIDES, SIDES)]
    assert strategies(check(parse(text), *runs, exact=True, threads=3)) == ["squares"]


def test_rows_that_run_backwards():
    text = """g (float[h, w] x) => (y) {
        r = Slice(x, start, end, axis, step)
        y = Transpose(r) }"""
    model = parse(text, start=[-1], end=[-9999], axis=[0], step=[-1])
    assert strategies(
        check(model, *({"x": random(side, 200)} for side in (3, 9, 700)), exact=True)
    ) == ["squares"]
