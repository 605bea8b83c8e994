"""Compiling models ahead of time into EPContext models. `tvm-ep compile` calls this."""

import contextlib
import json
import logging
import mmap
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from tvm_ep.errors import OptionError, TvmEpError
from tvm_ep.options import Options
from tvm_ep.provider import context_writer, side_files
from tvm_ep.provider.provider import NOT_STORED
from tvm_ep.report import Report
from tvm_ep.runtime.host import files
from tvm_ep.runtime.storage import atomic
from tvm_ep.session import InferenceSession

logger = logging.getLogger(__name__)

_MODEL_START = b"\x08"  # the tag of ModelProto's first field, the IR version
_PORTABLE_IR_VERSION = 13  # the newest that every supported ORT reads
_NODES_NAMED = 10


def compile_models(
    paths: Sequence[str | os.PathLike[str]],
    output_dir: str | os.PathLike[str],
    provider_options: Mapping[str, Any] | None = None,
    embed: bool = False,
    targets: Sequence[str] = (),
) -> list[Path]:
    """Writes `<name>_ctx.onnx` for each model, and returns the files written, models first.

    The models share one `.bin`, in which equal weights stand once, unless `embed` puts each one's
    data inside it. There is code for each of `targets`, if any are given. A context model among
    the paths is made again. No file in the folder changes unless all the models compile.
    """
    models, folder = [Path(path) for path in paths], Path(output_dir)
    stems = [
        model.stem.removesuffix("_ctx") if _is_context(model) else model.stem for model in models
    ]
    names = [f"{stem}_ctx.onnx" for stem in stems]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise OptionError(f"two of the models would both become {min(repeated)}; rename one")
    for output in (folder / name for name in names):
        if output.is_file() and output.stat().st_size and not _mentions(output, b"EPContext"):
            raise OptionError(f"{output} is not a context model, and would be lost; move it")
    targets = list(dict.fromkeys(Options.parse({"target": each}).target for each in targets))
    provider_options = {**(provider_options or {}), **({"target": targets[0]} if targets else {})}
    staging = contextlib.ExitStack()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        drafts = staging.enter_context(atomic.drafting_folder(folder))
    except OSError as error:
        raise TvmEpError(f"cannot write to {folder}: {error.strerror}") from error

    with staging:
        shared = [] if embed or not models else [_side_file_name(folder, stems[0], names)]
        entries = {
            context_writer.GROUP_KEY: drafts.name,
            context_writer.FILE_NAME_KEY: "".join(shared),
            context_writer.MORE_TARGETS_KEY: json.dumps(targets[1:]),
        }
        try:
            for model, name in zip(models, names, strict=True):
                options = _export_options(drafts / name, embed, name == names[-1], entries)
                report = InferenceSession(
                    model, options, provider_options=provider_options
                ).report()
                if not report.partitions:
                    raise TvmEpError(f"no node of {model} runs on TVM; `tvm-ep explain` says why")
                _warn_of_missing_partitions(model, report)
                _lower_ir_version(drafts / name)
        finally:
            side_files.abandon_group(drafts.name)

        if shared and not _may_write(folder / shared[0], names):
            raise TvmEpError(f"another program has just written {folder / shared[0]}; try again")
        for name in shared + names:
            files.replace(drafts / name, folder / name)
    return [folder / name for name in names + shared]


def _export_options(
    output: Path, embed: bool, is_last: bool, entries: Mapping[str, str]
) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    # Higher levels would rewrite the CPU provider's nodes for this machine.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_file_path", str(output))
    options.add_session_config_entry("ep.context_embed_mode", str(int(embed)))
    if not embed:
        options.add_session_config_entry("ep.share_ep_contexts", "1")
        options.add_session_config_entry("ep.stop_share_ep_contexts", str(int(is_last)))
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options


def _lower_ir_version(model: Path) -> None:
    """Lowers a model's IR version. ORT writes the newest that it knows, which older ORTs refuse."""
    with model.open("r+b") as file:
        if file.read(1) == _MODEL_START and file.read(1)[0] > _PORTABLE_IR_VERSION:
            file.seek(1)
            file.write(bytes([_PORTABLE_IR_VERSION]))


def _warn_of_missing_partitions(model: Path, report: Report) -> None:
    if missing := [node.name for node in report.nodes if node.reason == NOT_STORED]:
        more = len(missing) - _NODES_NAMED
        logger.warning(
            "%s: the context model has no code for the nodes inside an If, Loop or Scan that ORT "
            "runs (%s), as ORT cannot store it. Python compiles them at load; in any other "
            "process they run on ORT's CPU provider",
            model.name,
            ", ".join(map(repr, missing[:_NODES_NAMED]))
            + (f" and {more} more" if more > 0 else ""),
        )


def _side_file_name(folder: Path, stem: str, replaced: Collection[str]) -> str:
    return next(name for name in side_files.names_for(stem) if _may_write(folder / name, replaced))


def _may_write(side_file: Path, replaced: Collection[str]) -> bool:
    """Whether a .bin is new, or serves some of the models that are being replaced and no other."""
    if not os.path.lexists(side_file):
        return True
    name = os.fsencode(side_file.name)
    users = {path.name for path in side_file.parent.iterdir() if _mentions(path, name)}
    return bool(users) and users <= set(replaced)


def _is_context(model: Path) -> bool:
    return model.stem.endswith("_ctx") and _mentions(model, b"EPContext")


def _mentions(path: Path, text: bytes) -> bool:
    """Whether a file is an ONNX model with that text in it. One that we may not read might be."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            if file.read(1) != _MODEL_START:
                return False
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return data.find(text, 0) >= 0
    except OSError:
        return True
