"""MobileNetV2 with seeded weights, scaled so that every layer's values keep about the same size."""

from pathlib import Path

import numpy as np
import onnx

from benchmarks.drafting import Draft

# expansion, channels, blocks, the first block's stride
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)
_RELU_GAIN = 2**0.5


def build(out: Path) -> None:
    draft = Draft(np.random.default_rng(0), opset=17)
    limits = draft.constant(np.float32(0)), draft.constant(np.float32(6))

    def conv(x: str, inputs: int, outputs: int, size=1, stride=1, group=1, gain=1.0) -> str:
        weights = draft.weights(outputs, inputs // group, size, size, gain=gain)
        bias = draft.constant(draft.normal(outputs) / 10)
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        return draft.node("Conv", x, weights, bias, group=group, **window)

    def conv_relu6(*arguments: object, **keywords: int) -> str:
        return draft.node("Clip", conv(*arguments, **keywords, gain=_RELU_GAIN), *limits)

    x = draft.input(draft.normal(1, 3, 224, 224), name="pixel_values", free=[0])
    x, width = conv_relu6(x, 3, 32, size=3, stride=2), 32
    for expansion, channels, blocks, first_stride in _STAGES:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = width * expansion
            y = conv_relu6(x, width, hidden) if expansion > 1 else x
            y = conv_relu6(y, hidden, hidden, size=3, stride=stride, group=hidden)
            if stride == 1 and width == channels:
                x = draft.node("Add", x, conv(y, hidden, channels, gain=0.5))
            else:
                x, width = conv(y, hidden, channels, gain=0.8), channels
    x = draft.node("Flatten", draft.node("GlobalAveragePool", conv_relu6(x, width, 1280)))
    bias = draft.constant(draft.normal(1000) / 10)
    logits = draft.node("Gemm", x, draft.weights(1000, 1280), bias, transB=1)
    onnx.save(onnx.shape_inference.infer_shapes(draft.model(logits)), out)
