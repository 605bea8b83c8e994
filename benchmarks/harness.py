"""Run many small models whose answers are known, each where a crash costs only that one."""

import collections
import queue
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from typing import Any

import onnxruntime
from rich.console import Console
from rich.progress import track

from tvm_ep.measure import sessions
from tvm_ep.measure.worker import Worker, WorkerLostError

_TIMEOUT_S = 300
_NO_FALLBACK = {"session.disable_cpu_ep_fallback": "1"}
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Run:
    feeds: dict[str, Any]
    expected: dict[str, Any] | None  # None if the run must raise


@dataclass(frozen=True)
class Case:
    name: str
    group: str  # its operator, or the kind of fault that it stands for
    model: sessions.Model
    runs: tuple[Run, ...]
    assert_right: Callable[..., None]  # (got, want, name=...)


class Status(Enum):
    PASSED = "passed"
    FOLDED = "passed, but ORT left no node to run"
    FELL_BACK = "needs the CPU provider"
    WRONG = "WRONG"
    RAISED = "RAISED"
    CRASHED = "CRASHED"


@dataclass(frozen=True)
class Outcome:
    case: Case
    status: Status
    details: tuple[str, ...] = ()  # the error, or why each operator fell back

    @property
    def failed(self) -> bool:
        return self.status in (Status.WRONG, Status.RAISED, Status.CRASHED)


@dataclass(frozen=True)
class Way:
    """How a case is run: on ORT's CPU provider alone, or with us, allowing fallback or not."""

    provider_options: Mapping[str, Any] | None = None
    fallback: bool = True


ON_CPU = Way()


def run_case(worker: Worker, case: Case, way: Way) -> Outcome:
    try:
        return Outcome(case, *worker.call(_judge, case, way, timeout_s=_TIMEOUT_S))
    except WorkerLostError as error:
        return Outcome(case, Status.CRASHED, (str(error),))


def run_cases(cases: Sequence[Case], way: Way, title: str, jobs: int = 1) -> list[Outcome]:
    workers = [Worker() for _ in range(jobs)]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(case: Case) -> Outcome:
        worker = idle.get()
        try:
            return run_case(worker, case, way)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(jobs)
    try:
        return list(_with_progress(pool.map(run, cases), len(cases), title))
    finally:
        pool.shutdown(cancel_futures=True)
        for worker in workers:
            worker.close()


def summarise(title: str, outcomes: Sequence[Outcome], verbose: bool = False) -> str:
    """The counts, then the fallbacks and failures, grouped by operator and cause."""
    counts = collections.Counter(outcome.status for outcome in outcomes)
    lines = [f"{title}: {len(outcomes)} cases"]
    lines += [f"  {counts[status]:5} {status.value}" for status in Status if counts[status]]
    for status in (Status.FELL_BACK, Status.RAISED, Status.CRASHED, Status.WRONG):
        names = collections.defaultdict(list)
        for outcome in outcomes:
            for detail in outcome.details if outcome.status is status else ():
                cause = f"{outcome.case.group}: {detail}" if outcome.failed else detail
                names[cause if verbose else _abridge(cause)].append(outcome.case.name)
        lines += [f"\n  {status.value}"] if names else []
        for cause, cases in sorted(names.items()):
            shown = ", ".join(cases if verbose else cases[:_NAMES_SHOWN])
            lines.append(f"  {len(cases):5} {cause}  [{shown}]")
    return "\n".join(lines) + "\n"


def _abridge(message: str) -> str:
    without_preamble = re.sub(r"\[ONNXRuntimeError\] : \d+ : |Non-zero.*?Message: ", "", message)
    return " ".join(without_preamble.split())[:240]


def _with_progress(outcomes: Iterable[Outcome], total: int, title: str) -> Iterable[Outcome]:
    console = Console(stderr=True)
    return track(outcomes, title, total, console=console, disable=not console.is_terminal)


def _judge(case: Case, way: Way) -> tuple[Status, tuple[str, ...]]:
    try:
        return _open_and_run(case, way)
    except AssertionError as error:
        return Status.WRONG, (str(error),)
    except Exception as error:
        return Status.RAISED, (str(error),)


def _open_and_run(case: Case, way: Way) -> tuple[Status, tuple[str, ...]]:
    if way.provider_options is None:
        _check_runs(sessions.on_cpu(case.model, threads=1), case)
        return Status.PASSED, ()
    try:
        config = {} if way.fallback else _NO_FALLBACK
        session = sessions.on_tvm(case.model, 2, way.provider_options, config)
    except Exception:
        reasons = () if way.fallback else _fallback_reasons(case, way)
        if not reasons:
            raise
        return Status.FELL_BACK, reasons
    _check_runs(session, case)
    nodes = session.report().nodes
    assert way.fallback or all(node.provider == "tvm" for node in nodes), "a node ran on the CPU"
    return Status.PASSED if nodes else Status.FOLDED, ()


def _fallback_reasons(case: Case, way: Way) -> tuple[str, ...]:
    nodes = sessions.on_tvm(case.model, 1, way.provider_options).report().nodes
    return tuple(sorted({f"{n.op_type}: {n.reason}" for n in nodes if n.provider != "tvm"}))


def _check_runs(session: onnxruntime.InferenceSession, case: Case) -> None:
    for run in case.runs:
        if run.expected is None:
            try:
                session.run(None, run.feeds)
            except Exception:
                continue
            raise AssertionError("the run returned, and should have raised")
        results = session.run(list(run.expected), run.feeds)
        for got, (name, want) in zip(results, run.expected.items(), strict=True):
            case.assert_right(got, want, name=name)
