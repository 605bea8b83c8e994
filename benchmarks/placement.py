"""How much of a run is spent on TVM, by ORT's own profiler."""

import collections
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import tvm_ep
from benchmarks.zoo.inputs import Feeds
from tvm_ep.measure import sessions

_CONTAINERS = {"If", "Loop", "Scan"}  # their time includes that of the nodes inside
_RUNS = 3


def share_on_tvm(path: Path, feeds: Feeds, provider_options: Mapping[str, str]) -> float:
    options = sessions.session_options(threads=1)
    options.enable_profiling = True
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = f"{folder}/profile"
        session = tvm_ep.InferenceSession(
            path, options, provider="tvm", provider_options=dict(provider_options)
        )
        for _ in range(_RUNS):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text())
    durations = collections.defaultdict(list)
    for event in events:
        details = event.get("args", {})
        if "provider" in details and details["op_name"] not in _CONTAINERS:
            on_tvm = details["provider"] != "CPUExecutionProvider"
            durations[on_tvm, event["name"]].append(event["dur"])
    best = {key: min(times) for key, times in durations.items()}
    return sum(time for (on_tvm, _), time in best.items() if on_tvm) / sum(best.values())
