"""Times the families against ORT."""

from functools import partial
from typing import Annotated

import typer

from benchmarks import arguments, families
from benchmarks.zoo.inputs import Feeds
from tvm_ep.measure import sessions, timing


def _models(names: list[str] | None) -> list[str]:
    chosen = []
    for name in names or families.NAMES:
        found = [model for model in families.NAMES if name in (model, model.rsplit("_", 1)[0])]
        if not found:
            raise typer.BadParameter(f"no model {name!r}; there are {', '.join(families.NAMES)}")
        chosen += found
    return chosen


def _feeds(name: str, past: int | None) -> Feeds:
    if past is None or name.endswith("prefill"):
        return families.feeds(name)
    return families.tokens(name, 1, 1, past)


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help="Families, or models such as qwen3_decode.")
    ] = None,
    threads: arguments.Threads = 1,
    past: Annotated[int | None, typer.Option(min=0, help="Tokens before a decoded one.")] = None,
    option: arguments.ProviderOptions = None,
) -> None:
    """Time a token and a prompt of each family of chat models, and say what fell back."""
    for name in _models(names):
        path, feeds = families.path(name), _feeds(name, past)
        ours = sessions.on_tvm(path, threads, arguments.provider_options(option))
        contenders = {"ORT": sessions.on_cpu(path, threads), "tvm_ep": ours}
        runs = {key: partial(session.run, None, feeds) for key, session in contenders.items()}
        theirs, own = timing.compare(runs).timings.values()
        report = ours.report()
        left = sorted({node.op_type for node in report.nodes if node.provider != "tvm"})
        print(
            f"{name}: ORT {theirs.median_ms:.2f} ms, tvm_ep {own.median_ms:.2f} ms, "
            f"{own.speedup:.2f} times; {report.partitions} partition(s), "
            f"left to ORT: {', '.join(left) or 'nothing'}"
        )
