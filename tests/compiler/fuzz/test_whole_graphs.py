"""Random whole graphs keep each element's own bound, with every optional pass on and off."""

import pytest

from tests.compiler.fuzz.hunt import check_seed


@pytest.mark.parametrize("seed", range(12))
def test_a_whole_graph_keeps_its_bounds(seed):
    check_seed(seed)
