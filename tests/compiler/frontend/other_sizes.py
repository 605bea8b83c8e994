"""Gives a node other sizes than it was written for, and finds where a run would fail.

Nothing is compiled: the guards are evaluated as `plan` would, and a variant is only lowered.
"""

import copy
import itertools

import numpy as np
from onnx import helper

from tests.support import cpu_session
from tvm_ep.compiler.frontend.analysis import analyse
from tvm_ep.compiler.frontend.edge_cases import first_broken_guard
from tvm_ep.compiler.frontend.lowering import lower_partition
from tvm_ep.compiler.settings import Settings
from tvm_ep.errors import TvmEpError


def with_free_sizes(model, feeds, places):
    """`places` are pairs of an input's name and an axis. All other sizes are fixed."""
    model = copy.deepcopy(model)
    del model.graph.input[:]
    for name, value in feeds.items():
        dims = [f"{name}_{a}" if (name, a) in places else n for a, n in enumerate(value.shape)]
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, dims))
    return model


def every_place(feeds):
    return [(name, axis) for name, value in feeds.items() for axis in range(value.ndim)]


def _groups(feeds):
    """Places that change together: one alone, two that look alike, and all of one size."""
    places = sorted(every_place(feeds), key=lambda place: feeds[place[0]].shape[place[1]])
    for size, alike in itertools.groupby(places, lambda place: feeds[place[0]].shape[place[1]]):
        alike = tuple(alike)
        pairs = [
            (a, b)
            for a, b in itertools.combinations(alike, 2)
            if a[1] == b[1] and feeds[a[0]].shape == feeds[b[0]].shape
        ]
        for group in dict.fromkeys([*((place,) for place in alike), *pairs, alike]):
            yield size, group


def _resized(feeds, group, size):
    feeds = dict(feeds)
    for name, axis in group:
        feeds[name] = np.resize(
            feeds[name], (*feeds[name].shape[:axis], size, *feeds[name].shape[axis + 1 :])
        )
    return feeds


def refusals(model, feeds):
    """Yields other feeds, and the error of a run with them on a session that claims the node."""
    for size, group in _groups(feeds):
        free = with_free_sizes(model, feeds, group)
        if analyse(free).verdicts[0].reason:
            continue
        general = lower_partition(free, None, Settings())
        for other in sorted({0, 1, max(size - 1, 0), size + 1, 2 * size} - {size}):
            example = _resized(feeds, group, other)
            guard = first_broken_guard(general, example)
            try:
                if guard and not guard.complaint:
                    guard = first_broken_guard(lower_partition(free, example, Settings()), example)
            except TvmEpError as error:
                yield example, str(error)
                continue
            if guard:
                yield example, guard.complaint or "a variant fails its own guards"


def runs_on_ort(model, feeds):
    """To be called in a worker, since ORT itself crashes on some sizes."""
    session = cpu_session(with_free_sizes(model, feeds, every_place(feeds)))
    try:
        session.run(None, feeds)
    except Exception:  # ORT has a class for each status
        return False
    return True
