"""Each row of the table of dot instructions, for real where the CPU has it, and as its twin."""

from collections import OrderedDict

import numpy as np
import pytest

from tests.compiler.blocked_weights import n_bits
from tests.support import Weight, assert_close, node_model, random, tvm_session
from tvm_ep.compiler.cpu.formats import dots
from tvm_ep.compiler.cpu.target import resolve_target

NARROW = {dot.name: dot for dot in dots.DOTS if dot.group > 1}


def bytes_product(limit):
    a, b = (
        random(9, 67, dtype="uint8", high=256),
        random(67, 5, dtype="int8", low=-limit, high=limit),
    )
    a[0], b[:, 0] = 255, -limit
    model, feeds = node_model("MatMulInteger", a, Weight(b), Weight(np.uint8(3)))
    return model, feeds, (a.astype("int32") - 3) @ b, {}, 0


def blocked_product():
    (model, expected), a = n_bits(64, 5, 4, 32, "none", 4), random(3, 64)
    return model, {"x0": a}, expected(a), {}, 1e-5


def float_product(precision, tolerance):
    a, b = random(3, 301), random(301, 16)
    return *node_model("MatMul", a, Weight(b)), a @ b, {"matmul_precision": precision}, tolerance


CASES = {
    "vpmaddwd": lambda: float_product("high", 1e-3),
    "vpdpwssd": lambda: bytes_product(128),
    "vpdpbusd": lambda: bytes_product(128),
    "vpmaddubsw": lambda: bytes_product(64),
    "vpmaddubsw, vpaddw": blocked_product,
    "vdpbf16ps": lambda: float_product("medium", 1e-2),
    "sdot": lambda: bytes_product(128),
    "usdot": blocked_product,
    "smmla": lambda: bytes_product(128),
}


def test_every_row_has_a_case():
    assert CASES.keys() == NARROW.keys()


@pytest.mark.parametrize(("name", "case"), [*CASES.items(), ("smmla", blocked_product)])
@pytest.mark.parametrize("is_twin", [False, True])
def test_a_row_gives_the_right_sums(name, case, is_twin, monkeypatch, empty_cache_dir):
    dot, used = NARROW[name], set()
    if not (is_twin or dot.runs_on(resolve_target())):
        pytest.skip("this CPU lacks it")
    monkeypatch.setattr(
        dots, "DOTS", (dots.multiply_add("float32"), dot.twin() if is_twin else dot)
    )
    monkeypatch.setattr(dots.Dot, "cost_on", lambda self, target: 1e-3 if self.name == name else 9)
    add = dots.Dot.add
    monkeypatch.setattr(
        dots.Dot, "add", lambda self, *x, **y: used.add(self.name) or add(self, *x, **y)
    )
    monkeypatch.setattr("tvm_ep.compiler.program.objects._remembered", OrderedDict())
    model, feeds, want, options, tolerance = case()
    (got,) = tvm_session(model, **options).run(None, feeds)
    assert_close(got, want, exact=not tolerance, tolerance=tolerance or None)
    assert name in used


@pytest.mark.parametrize(
    ("target", "rows", "weights", "block", "name"),
    [
        ("x86-64", range(256), range(-128, 128), 0, "vpmaddwd"),
        ("haswell", range(256), range(-128, 128), 0, "vpmaddwd"),
        ("haswell", range(256), range(-64, 65), 0, "vpmaddubsw"),
        ("haswell", range(-127, 128), range(16), 32, "vpmaddubsw, vpaddw"),
        ("haswell", range(-127, 128), range(16), 64, "vpmaddubsw"),
        ("alderlake", range(256), range(-128, 128), 0, "vpdpbusd"),
        ("cascadelake", range(-127, 128), range(256), 32, "vpdpbusd"),
        ("neoverse-n1", range(-127, 128), range(16), 32, "sdot"),
        ("neoverse-v1", range(256), range(-128, 128), 0, "usdot"),
        ("neoverse-v1", range(-128, 128), range(-128, 128), 0, "smmla"),
        ("neoverse-v1", range(-127, 128), range(16), 32, "smmla"),
        ("cortex-a53", range(256), range(-128, 128), 0, "pairs"),
    ],
)
def test_the_fastest_exact_instruction_is_chosen(target, rows, weights, block, name):
    assert dots.for_integers(resolve_target(target), rows, weights, block).name == name
