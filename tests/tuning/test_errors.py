import math

import numpy as np

from tests.support import random
from tvm_ep.tuning.errors import Errors, shifted_copies


def test_errors_that_vary_from_input_to_input_call_for_more_margin():
    steady, wild = Errors([1.0] * 8), Errors([0.3, 1.0] * 4)
    assert 1 < steady.likely_worst < wild.likely_worst
    assert steady.likely_worst < Errors([1.0]).likely_worst
    assert [Errors([0.0, 0.0]).likely_worst, Errors([1, math.inf]).likely_worst] == [0, math.inf]


def test_only_long_float_inputs_are_shifted_and_each_copy_differently():
    feeds = {"sound": random(2, 100), "ids": np.arange(100), "gain": random(3)}
    copies = list(shifted_copies([feeds], 3))
    assert len({copy["sound"].tobytes() for copy in [feeds, *copies]}) == 4
    for copy in copies:
        np.testing.assert_array_equal(np.sort(copy["sound"]), np.sort(feeds["sound"]))
        assert copy["ids"] is feeds["ids"] and copy["gain"] is feeds["gain"]
    assert not list(shifted_copies([{"ids": feeds["ids"]}], 3))
