"""How far apart two right runs of a model can be.

Rounding to 8 bits turns a difference in the last bit into a whole step, and each layer passes the
steps on. So ORT is run again with its floats nudged, to see how far it moves from itself.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, numpy_helper

from tvm_ep.measure import sessions
from tvm_ep.measure.accuracy import relative_error, rms_error

_TRIALS = 3
_FEWEST_ELEMENTS = 16  # fewer may be a scale, an exponent or a limit
_MOST_EXTERNAL_ELEMENTS = 1 << 16  # larger ones stay in their file, which may be huge
_EXTERNAL_FOLDER = "session.model_external_initializers_file_folder_path"
# Of a value, by the narrowest format in use.
_NUDGES = {"": 1e-6, "float16": 5e-4, "high": 5e-4, "medium": 4e-3}
_LARGEST_MARGIN, _RMS_MARGIN = 3, 2
_WRONG_ANYWAY = 0.5  # as a root mean square


@dataclass(frozen=True)
class Noise:
    """Of one output."""

    largest: float
    rms: float

    @property
    def drowns_the_answer(self) -> bool:
        return _RMS_MARGIN * self.rms > _WRONG_ANYWAY

    def explains(self, got: Any, want: Any) -> bool:
        is_near = relative_error(got, want) <= _LARGEST_MARGIN * self.largest
        return is_near and rms_error([got], [want]) <= _RMS_MARGIN * self.rms


def measure_noise(
    model: sessions.Model,
    feeds: Mapping[str, Any],
    want: Sequence[Any],
    threads: int,
    provider_options: Mapping[str, str],
) -> list[Noise]:
    """`want` is ORT's answer. Options that ask for narrower numbers make the nudges larger."""
    asked = (provider_options.get(key, "") for key in ("weight_dtype", "matmul_precision"))
    nudge = max(_NUDGES.get(value.strip().lower(), _NUDGES[""]) for value in asked)
    config = {_EXTERNAL_FOLDER: str(model.absolute().parent)} if isinstance(model, Path) else {}
    answers = []
    for rng in map(np.random.default_rng, range(_TRIALS)):
        session = sessions.on_cpu(_nudged_model(model, nudge, rng), threads, config)
        answer = session.run(None, {name: _nudged(x, nudge, rng) for name, x in feeds.items()})
        if relative_error(answer, want) < math.inf:  # else a size or a NaN has changed
            answers.append(answer)
    return [
        Noise(
            max((relative_error(answer[i], output) for answer in answers), default=0.0),
            max((rms_error([answer[i]], [output]) for answer in answers), default=0.0),
        )
        for i, output in enumerate(want)
    ]


def _nudged_model(model: sessions.Model, nudge: float, rng: np.random.Generator) -> bytes:
    folder = str(model.parent) if isinstance(model, Path) else ""
    proto = onnx.load_from_string(model.read_bytes() if isinstance(model, Path) else model)
    for tensor in proto.graph.initializer:
        is_external = external_data_helper.uses_external_data(tensor)
        if is_external and math.prod(tensor.dims) > _MOST_EXTERNAL_ELEMENTS:
            continue
        if tensor.data_type in (tensor.FLOAT, tensor.FLOAT16):
            values = numpy_helper.to_array(tensor, folder)
            tensor.CopyFrom(numpy_helper.from_array(_nudged(values, nudge, rng), tensor.name))
    return proto.SerializeToString()


def _nudged(values: Any, nudge: float, rng: np.random.Generator) -> Any:
    """Whole numbers are left alone, since they may be masks or indices."""
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
        return values
    if values.size < _FEWEST_ELEMENTS or np.array_equal(values, values.round()):
        return values
    size = max(nudge, _NUDGES.get(values.dtype.name, 0))
    factors = 1 + size * rng.standard_normal(values.shape, np.float32)
    limit = np.finfo(values.dtype).max
    with np.errstate(over="ignore"):
        moved = (values * factors).astype(values.dtype)
    return np.where(np.abs(moved) <= limit, moved, values)
