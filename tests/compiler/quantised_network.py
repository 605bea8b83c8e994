"""A small network in 8 bits, as ORT's quantiser writes one."""

import numpy as np

from tests.support import parse, random

f32 = np.float32


def convolution(name, source, shape, attributes="", zero=0):
    """As ORT's quantiser writes one, between the activations' own conversions."""
    scales = random(shape[0], low=0.5, high=1) / f32(40 * np.prod(shape[1:]) ** 0.5)
    text = f"""{name}_w = DequantizeLinear<axis=0>({name}_q, {name}_s, {name}_z)
        {name}_b = DequantizeLinear<axis=0>({name}_c, {name}_t)
        {name}_y = Conv{attributes}({source}, {name}_w, {name}_b)"""
    weights = {
        "q": random(*shape, dtype="int8", low=-64, high=64),  # ORT may saturate beyond
        "s": scales,
        "z": np.full(shape[0], zero, "int8"),
        "c": random(shape[0], dtype="int32", low=-999, high=999),
        "t": scales * f32(0.03),
    }
    return text + through_levels(name), {f"{name}_{key}": value for key, value in weights.items()}


def through_levels(name, scale="scale"):
    return f""" {name}_k = QuantizeLinear({name}_y, {scale}, zero)
        {name} = DequantizeLinear({name}_k, {scale}, zero) """


def residual_block(zero):
    layers = [
        convolution("stem", "image", (16, 3, 3, 3), "<pads=[1, 1, 1, 1]>"),
        convolution("each", "pool", (16, 1, 3, 3), "<pads=[1, 1, 1, 1], group=16>", zero=3),
        convolution("mix", "each", (16, 16, 3, 3), "<pads=[1, 1, 1, 1]>"),
    ]
    return parse(
        f"""g (float[n, 3, 16, 16] image_y) => (sum) {{ {through_levels("image")} {layers[0][0]}
            pool_y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(stem) {through_levels("pool")}
            {layers[1][0]} {layers[2][0]}
            sum_y = Add(mix, pool) {through_levels("sum", "wider")} }}""",
        scale=f32(0.03),
        wider=f32(0.047),
        zero=zero,
        **{name: value for _, weights in layers for name, value in weights.items()},
    )
