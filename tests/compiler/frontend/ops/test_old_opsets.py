"""Before they were inputs, many operands were attributes, and some defaults differed."""

import numpy as np
import pytest

from tests.support import Weight, check_node, random

SCALES = [1.0, 2.0, 1.5]


@pytest.mark.parametrize(
    ("opset", "op_type", "operands", "attributes"),
    [
        (11, "Softmax", [], {}),
        (11, "LogSoftmax", [], {"axis": 0}),
        (11, "Hardmax", [], {}),
        (9, "Squeeze", [], {"axes": [0]}),
        (9, "Unsqueeze", [], {"axes": [0, 4]}),
        (9, "Split", [], {"axis": 2, "split": [1, 3], "outputs": 2}),
        (9, "Pad", [], {"pads": [0, 1, 0, 0, 0, 2], "value": 1.5}),
        (9, "Clip", [], {"min": -0.5}),
        (9, "Slice", [], {"starts": [1], "ends": [-1], "axes": [2]}),
        (9, "TopK", [], {"k": 2, "outputs": 2}),
        (11, "ReduceSum", [], {"axes": [-1], "keepdims": 0}),
        (7, "Upsample", [], {"scales": SCALES}),
        (9, "Upsample", [Weight(np.float32(SCALES))], {}),
        (10, "Resize", [Weight(np.float32(SCALES))], {"mode": "linear"}),
        (7, "PRelu", [Weight(np.float32([[0.1], [0.2], [0.3]]))], {}),
        (7, "BatchNormalization", [Weight(np.float32([1, 2, 3]))] * 4, {}),
    ],
)
def test_an_old_form(opset, op_type, operands, attributes):
    check_node(op_type, random(1, 3, 4), *operands, opset=opset, **attributes)
