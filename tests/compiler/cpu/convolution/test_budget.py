"""Transformed weights stay within their allowance, and go to the layers that gain most."""

from tests.support import check, parse, random
from tvm_ep.compiler.cpu.convolution import budget

TWO_LAYERS = """g (float[1, 64, 24, 24] large, float[1, 64, 8, 8] small) => (y, z) {
    [on_small] z = Conv<pads=[1, 1, 1, 1]>(small, v)
    [on_large] y = Conv<pads=[1, 1, 1, 1]>(large, w)
}"""


def test_the_layer_that_saves_most_for_its_bytes_is_transformed_first(monkeypatch, empty_cache_dir):
    monkeypatch.setattr(budget, "_ALWAYS_ALLOWED", allowed := 700_000)
    weights = {name: random(64, 64, 3, 3) for name in "vw"}
    feeds = {"large": random(1, 64, 24, 24), "small": random(1, 64, 8, 8)}
    report = check(parse(TWO_LAYERS, **weights), feeds).report()
    transformed = {call.nodes for call in report.calls if "winograd" in call.strategy}
    assert transformed == {("on_large",)}
    assert report.weight_bytes <= sum(w.nbytes for w in weights.values()) + allowed
