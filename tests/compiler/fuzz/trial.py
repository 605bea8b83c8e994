"""Packs independent sketches into one model, since a compile costs more than a run."""

import contextlib
from dataclasses import dataclass

import numpy as np
import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tests.compiler.fuzz.sketch import QUIET, RUNS, RejectedError, Sketch
from tests.support import assert_close, check, cpu_session, tvm_session
from tvm_ep.compiler.frontend.analysis import analyse
from tvm_ep.runtime.host import cpu

OPSETS = (10, 11, 13, 18, 21, 24, 24, 24)
# Where this CPU cannot run one of them, its own code stands in.
AVX2 = "haswell" if {"avx2", "fma"} <= cpu.host().features else ""
SSE2 = "x86-64" if cpu.host().architecture == "x86_64" else ""
TARGETS = ("", "", AVX2, SSE2)


@dataclass(frozen=True)
class Piece:
    model: onnx.ModelProto
    runs: list

    def __str__(self):
        shapes = [
            {k: v.tolist() if v.size < 9 else v.shape for k, v in r.items()} for r in self.runs
        ]
        shown = onnx.GraphProto()
        shown.CopyFrom(self.model.graph)
        for weight in shown.initializer:
            if np.prod(weight.dims) > 8:
                weight.ClearField("raw_data")
        return (
            f"opset {self.model.opset_import[0].version}\n{onnx.printer.to_text(shown)}\n{shapes}"
        )


def draw_pieces(rng, make, count, symbolic=None):
    """Up to `count` graphs from `make(sketch)` that ORT runs, and that the compiler takes whole."""
    opset, pieces = int(rng.choice(OPSETS)), []
    for number in range(40 * count):
        sketch = Sketch(rng, opset, f"p{number}", symbolic or rng.random() < 0.6)
        with contextlib.suppress(RejectedError):
            pieces.append(_finish(sketch, make(sketch)))
        if len(pieces) == count:
            break
    return pieces


def _finish(sketch, outputs):
    """Without what rejected nodes have left behind."""
    model, needed = sketch.model(outputs), set(outputs)
    graph = model.graph
    for node in reversed(list(graph.node)):
        if needed.isdisjoint(node.output):
            graph.node.remove(node)
        else:
            inner = (each for attribute in node.attribute for each in attribute.g.node)
            needed.update(node.input, *(each.input for each in inner))
    for entries in (graph.input, graph.initializer):
        for unused in [entry for entry in entries if entry.name not in needed]:
            entries.remove(unused)
    for verdict in analyse(model).verdicts:
        assert "could not be lowered" not in (verdict.reason or ""), (verdict.reason, graph.node)
        if verdict.reason:
            raise RejectedError(verdict.reason)
    return Piece(model, [{k: run[k] for k in run if k in needed} for run in sketch.feeds])


def packed(pieces):
    model = onnx.ModelProto()
    model.CopyFrom(pieces[0].model)
    for piece in pieces[1:]:
        model.graph.MergeFrom(piece.model.graph)
    runs = [{k: v for piece in pieces for k, v in piece.runs[n].items()} for n in range(RUNS)]
    return Piece(model, runs)


def draw_options(rng):
    return {
        "executor": str(rng.choice(["graph", "vm"])),
        "target": str(rng.choice(TARGETS)),
        "threads": int(rng.integers(1, 4)),
    }


def failures(pieces, **options):
    """The smallest groups of pieces that differ from ORT, each with its error."""
    whole = packed(pieces)
    try:
        check(whole.model, *whole.runs, whole.runs[0], **options)
    except Exception as error:
        middle = len(pieces) // 2
        halves = (pieces[:middle], pieces[middle:]) if middle else ()
        smaller = [found for half in halves for found in failures(half, **options)]
        return smaller or [(whole, error)]
    return []


def check_other_sizes(rng, piece, **options):
    """Changes free sizes at random. What ORT computes must agree; the rest may be refused."""
    reference, session = cpu_session(piece.model), tvm_session(piece.model, **options)
    for _ in range(2 * RUNS):
        feeds = dict(piece.runs[rng.integers(RUNS)])
        for info in piece.model.graph.input:
            array, dims = feeds[info.name], info.type.tensor_type.shape.dim
            shape = [
                size if dim.HasField("dim_value") or rng.random() < 0.7 else rng.integers(1, 4)
                for size, dim in zip(array.shape, dims, strict=True)
            ]
            feeds[info.name] = np.resize(array, shape)
        try:
            expected = reference.run(None, feeds, QUIET)
        except Exception:
            with contextlib.suppress(InvalidArgument):
                session.run(None, feeds, QUIET)
        else:
            for got, want in zip(session.run(None, feeds), expected, strict=True):
                assert_close(got, want, name=str(Piece(piece.model, [feeds])))
