"""Tokens a second through onnxruntime-genai, whose cache stays in place."""

import functools
import json
import statistics
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import tvm_ep
from benchmarks import arguments, zoo
from tvm_ep.measure.timing import wait_for_idle_threads

_MODELS = {"int4": "chat_q4_decode", "fp32": "chat_decode"}
_PROMPT, _ANSWER, _ROUNDS = 128, 32, 5
_ROOMS = (256, 8192)


def folder(precision: str) -> Path:
    """As the builder left it."""
    return zoo.path(_MODELS[precision]).parent / f"smollm_{precision}_genai"


@functools.cache
def _genai() -> Any:
    import onnxruntime_genai as og

    og.disable_telemetry_events()
    og.register_execution_provider_library("tvm_ep", tvm_ep.get_library_path())
    return og


def load(model: Path, threads: int, options: dict[str, str] | None) -> Any:
    """The model in a builder's folder: on TVM with no fallback, or with no options on the CPU."""
    config = _genai().Config(str(model))
    session: dict[str, Any] = {"intra_op_num_threads": threads}
    if options is not None:
        config.append_provider("tvm")
        for key, value in options.items():
            config.set_provider_option("tvm", key, value)
        session["session.disable_cpu_ep_fallback"] = "1"
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
    return _genai().Model(config)


def generate(model: Any, prompt: Any, count: int, room: int) -> tuple[list[int], float, float]:
    """The greedy tokens, the seconds of the prompt, and the median seconds of a later token."""
    parameters = _genai().GeneratorParams(model)
    parameters.set_search_options(max_length=room, min_length=len(prompt) + count, do_sample=False)
    generator = _genai().Generator(model, parameters)
    times = [time.perf_counter()]
    generator.append_tokens(prompt)
    for _ in range(count):
        generator.generate_next_token()
        times.append(time.perf_counter())
    first, *later = np.diff(times)
    return generator.get_sequence(0)[len(prompt) :].tolist(), first, statistics.median(later)


def main(
    precision: Annotated[str, typer.Argument(help="int4 or fp32.")] = "int4",
    threads: arguments.Threads = 1,
    option: arguments.ProviderOptions = None,
) -> None:
    """Time SmolLM2-135M's prompt and tokens, in a small cache and in a large one."""
    if precision not in _MODELS:
        raise typer.BadParameter(f"the precision is {' or '.join(_MODELS)}")
    contenders = None, arguments.provider_options(option)
    models = [load(folder(precision), threads, options) for options in contenders]
    prompt = np.random.default_rng(0).integers(256, 10000, _PROMPT).astype(np.int32)
    seconds = np.empty((_ROUNDS, len(_ROOMS), len(models), 2))
    for at in np.ndindex(seconds.shape[:3]):
        wait_for_idle_threads()
        seconds[at] = generate(models[at[2]], prompt, _ANSWER, _ROOMS[at[1]])[1:]
    for number, room in enumerate(_ROOMS):
        for phase, (name, tokens) in enumerate((("prompt", _PROMPT), ("answer", 1))):
            theirs, ours = seconds[:, number, :, phase].T
            print(
                f"room for {room}, {name}: ORT {tokens / np.median(theirs):.0f} tokens/s, "
                f"tvm_ep {tokens / np.median(ours):.0f}, {np.median(theirs / ours):.2f} times"
            )
