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
from tvm_ep.provider.subgraph_weights import with_weights_in_sight
from tvm_ep.report import Report
from tvm_ep.runtime.host import files
from tvm_ep.runtime.storage import atomic
from tvm_ep.session import InferenceSession

logger = logging.getLogger(__name__)

_MODEL_START = b"\x08"  # the tag of ModelProto's first field, the IR version
_PORTABLE_IR_VERSION = 13  # the newest that every supported ORT reads
_NODES_NAMED = 10
_CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")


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
        _export_group(models, [drafts / name for name in names], embed, entries, provider_options)
        if shared and not _may_write(folder / shared[0], names):
            raise TvmEpError(f"another program has just written {folder / shared[0]}; try again")
        for name in shared + names:
            files.replace(drafts / name, folder / name)
    return [folder / name for name in names + shared]


def _export_group(
    models: Sequence[Path],
    outputs: Sequence[Path],
    embed: bool,
    entries: Mapping[str, str],
    provider_options: Mapping[str, Any],
) -> None:
    """Has ORT write the context models. If it trips over subgraphs, the group starts again."""
    rearranged: set[Path] = set()
    reports: list[Report] = []
    try:
        while len(reports) < len(models):
            model, output = models[len(reports)], outputs[len(reports)]
            options = _export_options(output, embed, output == outputs[-1], entries)
            try:
                report = _export(model, options, provider_options, model in rearranged)
            except Exception as error:
                if not _is_the_writers_fault(model, error):
                    raise
                if model in rearranged:
                    raise TvmEpError(
                        f"ORT runs {model}, but fails to write a context model with the subgraphs "
                        f"that stay with it: {error}"
                    ) from error
                rearranged.add(model)
                reports.clear()
                side_files.abandon_group(entries[context_writer.GROUP_KEY])
                for each in outputs:
                    each.unlink(missing_ok=True)
            else:
                _require_partitions(model, report)
                reports.append(report)
    finally:
        side_files.abandon_group(entries[context_writer.GROUP_KEY])
    for model, output, report in zip(models, outputs, reports, strict=True):
        _warn_of_missing_partitions(model, report)
        _lower_ir_version(output)


def _is_the_writers_fault(model: Path, error: Exception) -> bool:
    """Whether ORT itself failed, on a model with subgraphs that it does load."""
    if isinstance(error, TvmEpError) or "[tvm_ep]" in str(error):
        return False
    if not any(_mentions(model, op_type.encode()) for op_type in _CONTROL_FLOW):
        return False
    try:
        onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    except Exception:  # ORT has a class for each status
        return False
    return True


def _export(
    model: Path,
    options: onnxruntime.SessionOptions,
    provider_options: Mapping[str, Any],
    is_rearranged: bool,
) -> Report:
    if not is_rearranged:
        return InferenceSession(model, options, provider_options=provider_options).report()
    # ORT would write a node that it has folded in a subgraph twice.
    options.add_session_config_entry("optimization.disable_specified_optimizers", "ConstantFolding")
    folder = str(model.resolve().parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    source, keepers = with_weights_in_sight(model)
    excluded = [*Options.parse(provider_options).exclude_ops, *keepers]
    chosen = {**provider_options, "exclude_ops": excluded}
    return InferenceSession(source, options, provider_options=chosen).report()


def _require_partitions(model: Path, report: Report) -> None:
    if not report.partitions and any(node.reason == NOT_STORED for node in report.nodes):
        left = next(node for node in report.nodes if node.op_type in _CONTROL_FLOW)
        raise TvmEpError(
            f"all that TVM could run of {model} is inside the {left.op_type} {left.name!r}, which "
            f"stays with ORT ({left.reason}), and {NOT_STORED}"
        )
    if not report.partitions:
        raise TvmEpError(f"no node of {model} runs on TVM; `tvm-ep explain` says why")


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
