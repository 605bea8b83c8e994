"""Finding the cases on which we are slower than ORT, before a user does."""

import dataclasses
import json
import re
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import arguments
from benchmarks.sweep import drawing, idioms, loops, products, quantised  # noqa: F401
from tvm_ep.errors import TvmEpError
from tvm_ep.measure import sessions, timing
from tvm_ep.measure.accuracy import rms_error
from tvm_ep.measure.profile import profile
from tvm_ep.measure.worker import Worker

FORMAT_VERSION = 2
_SHORTEST_MS = 0.02  # below it, the time is that of ORT's own call
_BEHIND, _LEVEL = 0.85, 0.97
_TURN_S, _ROUNDS = 0.004, 3
_TIMEOUT_S = 300
_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 5e-2
# Without VNNI, ORT's sums of bytes may saturate, unless it is given this option.
_UNSATURATED = {"session.x64quantprecision": "1"}


@dataclass(frozen=True)
class Finding:
    name: str
    description: str = ""
    ort_ms: float = 0.0
    speed: float = 0.0  # over ORT, in its exact mode if its default gives another answer
    over_saturating: float = 0.0  # in that case, over its default
    fallback: str = ""  # why a node ran on ORT
    fault: str = ""  # a wrong answer, an error or a crash
    kernels: Sequence[str] = ()


def main(
    cases: Annotated[
        list[str] | None, typer.Argument(help="Names of cases, in place of a seed's.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    count: Annotated[int, typer.Option(min=1, help="Cases, over all the families.")] = 500,
    family: Annotated[str, typer.Option(help="Keep the families that match this pattern.")] = "",
    log: Annotated[
        Path | None, typer.Option(help="Keep the findings here, and skip the cases that it has.")
    ] = None,
    again_below: Annotated[
        float, typer.Option(help="Time again the cases in the log that were slower than this.")
    ] = 0.0,
    worst: Annotated[int, typer.Option(min=0, help="Cases to list.")] = 30,
    with_profile: Annotated[bool, typer.Option("--profile", help="List their kernels.")] = False,
    threads: arguments.Threads = 1,
    option: arguments.ProviderOptions = None,
) -> None:
    """Time seeded cases of every operator family against ORT, and list the worst first."""
    names = cases or drawing.names(seed, count)
    if unknown := {_family(name) for name in names} - set(drawing.FAMILIES):
        known = ", ".join(drawing.FAMILIES)
        raise typer.BadParameter(f"no family {unknown.pop()!r}; there are {known}")
    names = [name for name in names if re.search(family, _family(name))]
    options = arguments.provider_options(option)
    setting = {"version": FORMAT_VERSION, "threads": threads, "options": options}
    found = _read(log, setting) if log and log.exists() else {}
    with Worker() as worker:
        for name in names:
            if name in found and found[name].speed >= again_below:
                continue
            try:
                job = name, threads, options, with_profile
                found[name] = worker.call(examine, *job, timeout_s=_TIMEOUT_S)
            except TvmEpError as error:
                found[name] = Finding(name, fault=" ".join(str(error).split()))
            if log:
                with log.open("a") as file:
                    print(json.dumps([setting, dataclasses.asdict(found[name])]), file=file)
    findings = [found[name] for name in names]
    print(*_worst(findings, worst, every=bool(cases)), sep="\n")
    if not cases:
        print("", *_distribution(findings), sep="\n")
    sys.exit(int(any(finding.fault for finding in findings)))


def examine(name: str, threads: int, options: Mapping[str, str], with_profile: bool) -> Finding:
    model, feeds = drawing.draw(name)
    finding, source = Finding(name, drawing.describe(model, feeds)), model.SerializeToString()
    try:
        theirs = sessions.on_cpu(source, threads)
        exact = sessions.on_cpu(source, threads, _UNSATURATED)
        want = exact.run(None, feeds)
    except Exception:  # ORT has no kernel for this type, so there is nothing to compare with
        return finding
    ours = sessions.on_tvm(source, threads, options)
    error = rms_error(ours.run(None, feeds), want)
    is_narrow = "float16" in finding.description or "Q" in finding.description
    is_narrow |= "NBits" in finding.description or "matmul_precision" in options
    contenders = {"ort": theirs, "tvm": ours}
    if saturates := rms_error(theirs.run(None, feeds), want) > _TOLERANCE:
        contenders |= {"ort": exact, "saturating": theirs}
    runs = {name: partial(session.run, None, feeds) for name, session in contenders.items()}
    timings = timing.compare(runs, rounds=_ROUNDS, turn_s=_TURN_S).timings
    if timings["tvm"].speedup < 1.1 * _LEVEL:  # close calls get a longer look
        timings = timing.compare(runs, rounds=3 * _ROUNDS, turn_s=2 * _TURN_S).timings
    kernels = []
    if with_profile:
        kernels = profile(sessions.on_tvm(source, threads, {**options, "profile": "true"}), feeds)
    speed = timings["tvm"].speedup
    return dataclasses.replace(
        finding,
        ort_ms=timings["ort"].min_ms,
        speed=speed,
        over_saturating=speed / timings["saturating"].speedup if saturates else 0.0,
        fallback=next((f"{n.op_type}: {n.reason}" for n in ours.report().fallbacks), ""),
        fault=f"off by {error:.0e}" * (error > (_NARROW_TOLERANCE if is_narrow else _TOLERANCE)),
        kernels=[f"{k.milliseconds:.3f} ms {k.workload} {'+'.join(k.operators)}" for k in kernels],
    )


def _read(log: Path, setting: Mapping[str, object]) -> dict[str, Finding]:
    """The last finding of each case. A line that was cut short has no closing bracket."""
    lines = (json.loads(line) for line in log.read_text().splitlines() if line.endswith("}]"))
    return {fields["name"]: Finding(**fields) for its, fields in lines if its == setting}


def _family(name: str) -> str:
    return name.partition("-")[0]


def _worst(findings: Sequence[Finding], count: int, every: bool) -> list[str]:
    """Every fault, then the slowest cases."""
    timed = (f for f in findings if not f.fault and (every or f.ort_ms > _SHORTEST_MS))
    lines = [f"FAULT {f.name}: {f.fault}. {f.description}" for f in findings if f.fault]
    for f in sorted(timed, key=lambda finding: finding.speed)[:count]:
        fallback = f" [on ORT: {f.fallback}]" * bool(f.fallback)
        other = f" [{f.over_saturating:.2f} over saturating sums]" * bool(f.over_saturating)
        case = f"{f.name}, ORT {f.ort_ms:.3g} ms: {f.description}"
        lines.append(f"{f.speed:.2f} {case}{fallback}{other}")
        lines += (f"       {kernel}" for kernel in f.kernels)
    return lines


def _distribution(findings: Sequence[Finding]) -> list[str]:
    timed = [finding for finding in findings if finding.ort_ms > _SHORTEST_MS]
    groups = {name: [f for f in timed if _family(f.name) == name] for name in drawing.FAMILIES}
    lines = [
        f"{len(timed)} of {len(findings)} cases take ORT over {_SHORTEST_MS} ms.",
        "",
        f"| Family | Cases | Wholly on TVM | Below {_BEHIND} | Below {_LEVEL} | Worst | Median |",
        "|---|" + "--:|" * 6,
    ]
    for name, own in (groups | {"**All**": timed}).items():
        if speeds := [finding.speed for finding in own]:
            counts = [len(own), sum(not finding.fallback for finding in own)]
            counts += (sum(speed < limit for speed in speeds) for limit in (_BEHIND, _LEVEL))
            ratios = f"{min(speeds):.2f} | {statistics.median(speeds):.2f}"
            lines.append(f"| {name} | {' | '.join(map(str, counts))} | {ratios} |")
    if others := [f.over_saturating for f in timed if f.over_saturating]:
        lines += (
            "",
            f"In {len(others)} cases ORT's sums saturate, so the table has its exact mode.",
            f"Over its default: worst {min(others):.2f}, median {statistics.median(others):.2f}.",
        )
    return lines
