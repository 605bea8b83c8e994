"""Making, loading and damaging context models."""

import shutil
from pathlib import Path

import onnx

import tvm_ep
from tests.provider.models import (
    matrix,
    rows,
    session_options,
)
from tests.support import assert_close, assert_on_tvm, cpu_session
from tvm_ep.runtime.storage import archive

TRUSTED = {"trust_context": True}


def export(model, path, config=None, options=None, **provider_options):
    """Saves the model at `path`, and returns the path of its context model."""
    onnx.save(model, path)
    options = options or session_options()
    for key, value in {"ep.context_enable": 1, **(config or {})}.items():
        options.add_session_config_entry(key, str(value))
    tvm_ep.InferenceSession(path, options, provider_options=provider_options)
    return path.with_name(f"{path.stem}_ctx.onnx")


def export_group(models, folder):
    for number, model in enumerate(models, start=1):
        config = {
            "ep.share_ep_contexts": 1,
            "ep.stop_share_ep_contexts": int(number == len(models)),
        }
        yield export(model, folder / f"m{number}.onnx", config)


def load(source, model, *runs, on_cpu=(), config=None, **provider_options):
    """A session on the context model, which must give the original model's answers."""
    options = session_options(config)
    session = tvm_ep.InferenceSession(source, options, provider_options=provider_options)
    for feeds in runs or [rows()]:
        for got, want in zip(
            session.run(None, feeds), cpu_session(model).run(None, feeds), strict=True
        ):
            assert_close(got, want)
    assert_on_tvm(session, but=on_cpu)
    return session


def context_attributes(path):
    nodes = (node for node in onnx.load(path).graph.node if node.op_type == "EPContext")
    return [{each.name: each for each in node.attribute} for node in nodes]


def files(folder):
    return sorted(path.name for path in folder.iterdir())


def used_stored_code(session):
    return session.report().compiles + session.report().cache_hits == 0


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


DAMAGE = {
    "cut short": lambda data: data[:-100],
    "cut short, at 0 bytes": lambda data: b"",
    "fail their checksum": lambda data: flip(data, data.index(matrix()[0, :2].tobytes())),
    "does not match its index": lambda data: flip(data, len(data) - 10),
    "newer format": lambda data: data[:8] + bytes([archive.FORMAT_VERSION + 1]) + data[9:],
    "not written by tvm_ep": lambda data: b"PK" + data,
}


def kept_context(tmp_path, version):
    """To add one, save the model `mixed` as mixed.onnx in a new folder, and run there:

    tvm-ep compile mixed.onnx -o . --target x86-64 --target "llvm -mtriple=aarch64-linux-gnu"
    """
    folder = shutil.copytree(Path(__file__).parent / "contexts" / f"v{version}", tmp_path / "copy")
    return folder / "mixed_ctx.onnx", folder / "mixed.onnx"


def overwrite(side_file, content):
    """In place, as `cp` does once the file has been made writable."""
    side_file.chmod(0o644)
    side_file.write_bytes(content)
