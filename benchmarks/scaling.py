"""How the provider behaves as shapes change, and as models, sequences and outputs grow."""

import itertools
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks import arguments, synthetic, zoo
from tvm_ep.measure import demo, sessions, timing
from tvm_ep.measure.accuracy import relative_error
from tvm_ep.measure.worker import Worker

_MAX_BATCH, _MAX_LENGTH = 8, 128


def zero_copy(
    megabytes: Annotated[int, typer.Option(min=1, help="The size of the output.")] = 64,
    threads: arguments.Threads = 1,
) -> None:
    """Time an elementwise model with `set_output_zero_copy` on and off, under IOBinding."""
    x = np.random.default_rng(0).standard_normal(megabytes << 18, np.float32)
    for executor in ("graph", "vm"):
        runs, outputs = {}, {}
        for setting in ("false", "true"):
            options = {"executor": executor, "set_output_zero_copy": setting}
            session = sessions.on_tvm(synthetic.elementwise(), threads, options)
            assert not session.report().fallbacks
            y = outputs[setting] = np.zeros_like(x)
            binding = session.io_binding()
            binding.bind_cpu_input("x", x)
            binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
            runs[setting] = partial(session.run_with_iobinding, binding)
        speedup = timing.compare(runs).timings["true"].speedup
        np.testing.assert_array_equal(outputs["true"], outputs["false"])
        print(f"{executor}: zero copy is {speedup:.2f} times as fast as copying")


def new_shapes(threads: arguments.Threads = 1) -> None:
    """Time MiniLM's first run at each of 30 shapes, against ORT's first run at the same."""
    path = zoo.path("minilm")
    contenders = {"ort": sessions.on_cpu(path, threads), "tvm": sessions.on_tvm(path, threads)}
    for session in contenders.values():
        session.run(None, zoo.feeds("minilm"))
    compiles = contenders["tvm"].report().compiles
    ratios, errors = [], []
    for index, shape in enumerate(_token_shapes(30)):
        feeds, seconds, results = _tokens(*shape), {}, {}
        for name in sorted(contenders, reverse=index % 2 == 1):
            timing.wait_for_idle_threads()
            started = time.perf_counter()
            results[name] = contenders[name].run(None, feeds)
            seconds[name] = time.perf_counter() - started
        ratios.append(seconds["ort"] / seconds["tvm"])
        errors.append(relative_error(results["tvm"], results["ort"]))
    print(
        f"30 new shapes: {contenders['tvm'].report().compiles - compiles} compiles, "
        f"speed over ORT {np.median(ratios):.2f} in the median and {min(ratios):.2f} at worst, "
        f"error {max(errors):.0e}"
    )


def shape_memory(
    count: Annotated[int, typer.Option(min=1, max=_MAX_BATCH * _MAX_LENGTH)] = 1000,
    threads: arguments.Threads = 2,
) -> None:
    """Compare MiniLM's memory after many different shapes with that after the largest alone."""
    sessions.on_tvm(zoo.path("minilm"))  # fills the cache, so that the compiler is not counted
    for label, shapes in (("the largest alone", []), (f"{count} shapes", _token_shapes(count))):
        with Worker() as worker:
            resident, arena = worker.call(_memory_after, shapes, threads)
        print(f"after {label}: {resident:.0f} MB resident, arena {arena:.1f} MB")


def depth(
    layers: Annotated[int, typer.Option(min=1)] = 6, option: arguments.ProviderOptions = None
) -> None:
    """Compile a transformer, and one with ten times the layers."""
    for count in (layers, 10 * layers):
        with Worker() as worker:
            nodes, seconds, peak = worker.call(_compile, count, arguments.provider_options(option))
        print(f"{count} layers, {nodes} nodes: compiled in {seconds:.1f} s, peak {peak:.0f} MB")


def long_sequence(
    steps: Annotated[int, typer.Option(min=1)] = 10_000, threads: arguments.Threads = 1
) -> None:
    """Run the recurrent models for many steps, and compare the scratch of 2 and 8 layers."""
    rng = np.random.default_rng(0)
    feeds = {"x": rng.standard_normal((steps, 1, zoo.inputs.RNN_WIDTH), np.float32)}
    for name in ("gru", "lstm"):
        path, short = zoo.path(name), zoo.feeds(name)
        ort, ours = sessions.on_cpu(path, threads), sessions.on_tvm(path, threads)
        ours.run(None, short)
        before = ours.report()
        assert not before.fallbacks
        error = relative_error(ours.run(None, feeds), ort.run(None, feeds))
        runs = {"ort": partial(ort.run, None, feeds), "tvm": partial(ours.run, None, feeds)}
        speedup = timing.compare(runs, rounds=3, warmup=0).timings["tvm"].speedup
        compiles = ours.report().compiles - before.compiles
        print(f"{name}, {steps} steps: {compiles} compiles, error {error:.0e}, {speedup:.2f} x ORT")
        deep = sessions.on_tvm(
            synthetic.recurrent_stack(name.upper(), 8, zoo.inputs.RNN_WIDTH), threads
        )
        deep.run(None, short)
        shallow_bytes, deep_bytes = before.layer_scope_bytes, deep.report().layer_scope_bytes
        print(f"{name}, layer scope: {shallow_bytes} bytes for 2 layers, {deep_bytes} for 8")


def _token_shapes(count: int) -> list[tuple[int, int]]:
    shapes = list(itertools.product(range(1, _MAX_BATCH + 1), range(1, _MAX_LENGTH + 1)))
    return [shapes[index] for index in np.random.default_rng(0).permutation(len(shapes))[:count]]


def _tokens(batch: int, length: int) -> zoo.inputs.Feeds:
    ids = np.random.default_rng([batch, length]).integers(2000, 12000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


def _memory_after(shapes: list[tuple[int, int]], threads: int) -> tuple[float, float]:
    session = sessions.on_tvm(zoo.path("minilm"), threads)
    for shape in [*shapes, (_MAX_BATCH, _MAX_LENGTH)]:
        session.run(None, _tokens(*shape))
    return _megabytes("VmRSS"), session.report().arena_bytes / 2**20


def _compile(layers: int, options: dict[str, str]) -> tuple[int, float, float]:
    model = demo.encoder(layers=layers, width=128)
    with tempfile.TemporaryDirectory() as empty:
        started = time.perf_counter()
        report = sessions.on_tvm(model, 1, options | {"cache_dir": empty}).report()
        seconds = time.perf_counter() - started
    assert not report.fallbacks
    return len(report.nodes), seconds, _megabytes("VmHWM")


def _megabytes(field: str) -> float:
    # Not getrusage, which carries a parent's peak into its child.
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024
