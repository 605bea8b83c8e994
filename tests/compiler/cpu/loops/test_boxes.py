"""Concatenations and paddings that are long enough to be cut into parts with no guard."""

import itertools

import pytest

from tests.support import check, check_node, parse, random, strategies


@pytest.mark.parametrize(("element", "dtype"), [("float", "float32"), ("uint8", "uint8")])
def test_a_concatenation_of_pieces_of_any_length(element, dtype):
    text = f"""g ({element}[n, p, 2] a, {element}[n, q, 2] b, {element}[n, 700, 2] c) => (y) {{
        y = Concat<axis=1>(a, b, c) }}"""
    runs = [
        {
            name: random(2, length, 2, dtype=dtype)
            for name, length in zip("abc", (p, q, 700), strict=True)
        }
        for p, q in itertools.product((0, 1, 33, 90000), repeat=2)
    ]
    assert strategies(check(parse(text), *runs, exact=True, threads=3)) == ["boxes"]


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("symbolic", [False, True])
def test_long_rows_are_padded(mode, symbolic):
    x = random(5, 3001, dtype="uint8" if mode == "constant" else "float32")
    session = check_node("Pad", x, [1, 3, 2, 40], mode=mode, symbolic=symbolic, exact=True)
    assert mode != "constant" or strategies(session) == ["boxes"]


@pytest.mark.parametrize("pads", [(-5, 7), (7, -5), (3000, -2500)])
def test_negative_pads_cut_long_rows(pads):
    x = random(3, 2600)
    session = check_node("Pad", x, [0, pads[0], 0, pads[1]], symbolic=True, exact=True)
    assert strategies(session) == ["boxes"]
