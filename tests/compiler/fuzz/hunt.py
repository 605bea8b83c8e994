"""Runs random whole graphs with every optional pass on, and with each one off.

For a long hunt, give it a first seed and a number of minutes:

    python -m tests.compiler.fuzz.hunt 1000 60
"""

import argparse
import contextlib
import functools
import itertools
import sys
import tempfile
import time
import traceback
from unittest import mock

import numpy as np
import onnxruntime
import pytest

from tests.compiler.channel_orders import ORDERS, channels
from tests.compiler.fuzz import trial
from tests.compiler.fuzz.bounds import assert_within
from tests.compiler.fuzz.whole_graphs import draw_graph
from tests.support import run_in_place, tvm_session
from tvm_ep.compiler import pipeline

OPTIONAL_PASSES = (
    "restrict",
    "scatter_into_outputs",
    "fuse_epilogues",
    "fuse",
    "inline",
    "update_in_place",
)
_FAR_OUT_OF_RANGE = 10_000


@contextlib.contextmanager
def passes_without(left_out):
    """Compiles without one pass, if any. Yields the names of those that have changed a graph."""
    passes_for, effective = pipeline.passes_for, set()

    def watched(run):
        @functools.wraps(run)
        def watching(graph):
            before = [id(step.computation) for step in graph.steps], list(graph.steps)
            if run.__name__ != left_out:
                run(graph)
            if [id(step.computation) for step in graph.steps] != before[0] or graph.in_place:
                effective.add(run.__name__)

        return watching

    def watched_passes(backend):
        passes = passes_for(backend)
        assert {run.__name__ for run in passes} >= set(OPTIONAL_PASSES)
        return tuple(map(watched, passes))

    with mock.patch.object(pipeline, "passes_for", watched_passes):
        yield effective


class Case:
    """A seed's graph, with a node that may fall back, and outputs that are bound to inputs."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        drawn = draw_graph(rng)
        self.model, self.outputs = drawn.model(), drawn.outputs
        names = [info.name for info in self.model.graph.input]
        self.runs = [{name: feeds[name] for name in names} for feeds in drawn.feeds]
        self.index = drawn.pick(*[name for name in drawn.indices if name in names] or [None])
        self.options, self.order = trial.draw_options(rng), drawn.pick(*ORDERS)
        if drawn.chance(0.35):
            self.options |= {
                "fallback": True,
                "exclude_ops": drawn.pick(*self.model.graph.node).name,
            }
        self.pairs = {}
        for output in self.outputs:
            free = [
                x for x in drawn.inputs if x.name in names and x.name not in self.pairs.values()
            ]
            if (alike := [x for x in free if x.shape == output.shape]) and drawn.chance(0.8):
                self.pairs[output.name] = drawn.pick(*alike).name

    def __str__(self):
        graph = trial.Piece(self.model, self.runs[:1])
        return f"{graph}\n{self.options}, channels {self.order}, bound as {self.pairs}"

    def check(self, left_out=None):
        """Returns the optional passes that changed the graph."""
        with tempfile.TemporaryDirectory() as cache, passes_without(left_out) as effective:
            with channels(self.order):
                session = tvm_session(self.model, cache_dir=cache, **self.options)
            self._check_runs(session, {})
            is_whole = all(node.provider == "tvm" for node in session.report().nodes)
            if self.pairs and (is_whole or self._is_right_in_ort):
                self._check_runs(session, self.pairs)
            if self.pairs and self.index and is_whole:
                self._check_refusal(session)
        return effective.intersection(OPTIONAL_PASSES)

    def _check_runs(self, session, pairs):
        for number, feeds in enumerate(self.runs):
            results = run_in_place(session, _copied(feeds), **pairs)
            for output in self.outputs:
                label = f"{output.name} in run {number}, bound as {pairs}"
                assert_within(results[output.name], output.runs[number], label)

    @functools.cached_property
    def _is_right_in_ort(self):
        """Whether ORT alone gives the same answers with the binding as without it.

        Its later fusions reorder nodes, and a provider sees only the order from before them.
        """
        levels = onnxruntime.GraphOptimizationLevel
        return all(map(self._is_right_at, (levels.ORT_ENABLE_BASIC, levels.ORT_ENABLE_ALL)))

    def _on_ort(self, level):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.graph_optimization_level = 1, level
        return onnxruntime.InferenceSession(self.model.SerializeToString(), options)

    def is_changed_before_we_see_it(self):
        """ORT may move a rounding up past an output, which then gets rounded for every provider."""

        def holds(level):
            with contextlib.suppress(AssertionError):
                self._check_runs(self._on_ort(level), {})
                return True
            return False

        levels = onnxruntime.GraphOptimizationLevel
        return holds(levels.ORT_DISABLE_ALL) and not holds(levels.ORT_ENABLE_BASIC)

    def _is_right_at(self, level):
        session = self._on_ort(level)
        return all(
            np.array_equal(bound, apart, equal_nan=True)
            for feeds in self.runs
            for bound, apart in zip(
                run_in_place(session, _copied(feeds), **self.pairs).values(),
                session.run(None, feeds),
                strict=True,
            )
        )

    def _check_refusal(self, session):
        feeds = _copied(self.runs[0])
        feeds[self.index].flat[-1] = _FAR_OUT_OF_RANGE
        with pytest.raises(RuntimeError, match="out of range"):
            run_in_place(session, feeds, **self.pairs)
        for state in self.pairs.values():
            assert np.array_equal(feeds[state], self.runs[0][state]), f"a refused run wrote {state}"


def _copied(feeds):
    return {name: array.copy() for name, array in feeds.items()}


def check_seed(seed):
    """A pass that left the graph as it was is not turned off, as that would compile the same."""
    case, left_out = Case(seed), None
    try:
        for left_out in sorted(case.check()):
            case.check(left_out)
    except Exception as error:
        if isinstance(error, AssertionError) and case.is_changed_before_we_see_it():
            return
        error.add_note(f"seed {seed}, without the pass {left_out}\n{case}")
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("first_seed", type=int)
    parser.add_argument("minutes", type=float)
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    end, failed = time.monotonic() + 60 * arguments.minutes, []
    for seed in itertools.count(arguments.first_seed):
        print(f"seed {seed}", file=sys.stderr, flush=True)  # A crash leaves no other trace.
        try:
            check_seed(seed)
        except (Exception, pytest.fail.Exception):
            failed.append(seed)
            print(traceback.format_exc(limit=-3), flush=True)
        if time.monotonic() > end:
            break
    print(f"seeds {arguments.first_seed} to {seed}; failed: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
