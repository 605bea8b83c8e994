from tests.support import Weight, check, node_model, random, strategies


def test_a_few_rows_by_very_many_short_columns():
    model, _ = node_model("MatMul", random(1, 64), Weight(random(64, 40_001)), symbolic=True)
    assert strategies(check(model, *({"x0": random(n, 64)} for n in (1, 2, 3, 8)))) == ["packed"]
