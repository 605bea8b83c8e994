"""Cases in 8 and 4 bits: float32 cases, put through ORT's own quantisers."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime import quantization

from benchmarks.sweep import products
from benchmarks.sweep.drawing import Drawing, family, require

_ERRORS_ONLY = 3


def _float_case(d: Drawing, *kinds: Callable[[Drawing], onnx.ModelProto]) -> onnx.ModelProto:
    model = onnx.shape_inference.infer_shapes(d.pick(*kinds)(d))
    require(len(model.graph.input) == 1)  # so the weights are constant
    return model


def _through_file(quantise: Callable[[Path], None]) -> onnx.ModelProto:
    logging.disable(logging.WARNING)  # advice on preparing the model
    onnxruntime.set_default_logger_severity(_ERRORS_ONLY)
    with tempfile.TemporaryDirectory() as folder:
        quantise(path := Path(folder) / "model.onnx")
        return onnx.load(path)


@family(5, dtypes=["float32"])
def static_int8(d: Drawing) -> onnx.ModelProto:
    kinds = products.conv, products.grouped, products.matmul, products.perceptron
    model, examples = _float_case(d, *kinds, *[products.conv_block] * 3), iter([d.feeds])

    class Examples(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(examples, None)

    form = d.pick("QDQ", "QDQ", "QOperator")
    settings = {
        "quant_format": quantization.QuantFormat[form],
        "per_channel": d.chance(0.5),
        "activation_type": quantization.QuantType[d.pick("QUInt8", "QUInt8", "QInt8")],
        "extra_options": {"UseQDQContribOps": form == "QDQ" and d.chance(0.2)},
    }
    return _through_file(
        lambda out: quantization.quantize_static(model, out, Examples(), **settings)
    )


@family(2, dtypes=["float32"])
def dynamic_int8(d: Drawing) -> onnx.ModelProto:
    model = _float_case(
        d, products.matmul, products.perceptron, products.perceptron, products.recurrent
    )
    per_channel = d.chance(0.5)
    return _through_file(lambda out: quantization.quantize_dynamic(model, out, None, per_channel))


@family(2, dtypes=["float32"])
def four_bit(d: Drawing) -> onnx.ModelProto:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.WARNING)
    quantiser = MatMulNBitsQuantizer(
        _float_case(d, products.perceptron),
        block_size=d.pick(32, 32, 64, 128),
        is_symmetric=d.chance(0.5),
        accuracy_level=d.pick(None, 4),
    )
    quantiser.process()
    return quantiser.model.model
