"""Compiling models ahead of time into EPContext models. `tvm-ep compile` calls this."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from tvm_ep.errors import OptionError, TvmEpError
from tvm_ep.provider import context_writer
from tvm_ep.session import InferenceSession


def compile_models(
    paths: Sequence[str | os.PathLike[str]],
    output_dir: str | os.PathLike[str],
    provider_options: Mapping[str, Any] | None = None,
    embed: bool = False,
) -> list[Path]:
    """Writes `<name>_ctx.onnx` for each model, and returns the files written, models first.

    The models share one `.bin`, in which equal weights stand once, unless `embed` puts each one's
    data inside it. No file in the folder changes unless all the models compile.
    """
    models, folder = [Path(path) for path in paths], Path(output_dir)
    names = [f"{model.stem}_ctx.onnx" for model in models]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise OptionError(f"two of the models would both become {min(repeated)}; rename one")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=".tvm-ep-", dir=folder)
    except OSError as error:
        raise TvmEpError(f"cannot write to {folder}: {error.strerror}") from error

    with staging:
        drafts = Path(staging.name)
        try:
            for model, name in zip(models, names, strict=True):
                options = _export_options(drafts / name, embed, is_last=name == names[-1])
                session = InferenceSession(model, options, provider_options=provider_options)
                if not session.report().partitions:
                    raise TvmEpError(f"no node of {model} runs on TVM; `tvm-ep explain` says why")
                del session  # before the next model is loaded
        finally:
            context_writer.abandon_group(drafts)

        side_files = sorted(path.name for path in drafts.iterdir() if path.name not in names)
        for name in side_files + names:
            (drafts / name).replace(folder / name)
    return [folder / name for name in names + side_files]


def _export_options(output: Path, embed: bool, is_last: bool) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    # Higher levels would rewrite the CPU provider's nodes for this machine.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_file_path", str(output))
    options.add_session_config_entry("ep.context_embed_mode", str(int(embed)))
    if not embed:
        options.add_session_config_entry("ep.share_ep_contexts", "1")
        options.add_session_config_entry("ep.stop_share_ep_contexts", str(int(is_last)))
    return options
