"""The two sessions that are compared: ORT's CPU provider and ours, set up alike."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime

from tvm_ep.session import InferenceSession

Model = Path | bytes

_FATAL_ONLY = 4  # ORT would also log each error that it raises


def session_options(
    threads: int = 0, config: Mapping[str, str] | None = None
) -> onnxruntime.SessionOptions:
    """Zero threads means ORT's default, which is one for each physical core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    return options


def on_cpu(
    model: Model, threads: int = 0, config: Mapping[str, str] | None = None
) -> onnxruntime.InferenceSession:
    options = session_options(threads, config)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def on_tvm(
    model: Model,
    threads: int = 0,
    provider_options: Mapping[str, Any] | None = None,
    config: Mapping[str, str] | None = None,
) -> InferenceSession:
    options = session_options(threads, config)
    chosen = dict(provider_options or {})
    return InferenceSession(model, options, provider="tvm", provider_options=chosen)
