"""Whether narrower arithmetic keeps the answer that a user cares about."""

import itertools
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pydoc_data import topics
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks import arguments, zoo
from benchmarks.zoo import inputs
from benchmarks.zoo.inputs import Feeds
from tvm_ep.measure import sessions
from tvm_ep.measure.accuracy import rms_error

_SENTENCE_WORDS = range(8, 25)
_CTC_BLANK = 0

Count = Annotated[int, typer.Option(min=2, help="Inputs for each model.")]


@dataclass(frozen=True)
class Task:
    question: str
    examples: Callable[[], Iterator[Feeds]]
    keep: Callable[[np.ndarray], Any]  # what matters of one run's first output
    answers: Callable[[list[Any]], Sequence[Any]] = list  # from what was kept of all runs


def _photos() -> Iterator[Feeds]:
    """Each is tinted and has its own contrast, or nearly all would be of one class."""
    for rng in map(np.random.default_rng, itertools.count()):
        photo = inputs.photos(rng, 1) * rng.uniform(0.2, 1.2) + rng.normal(0, 0.6, (3, 1, 1))
        yield {"pixel_values": photo.astype(np.float32)}


def _text_lines() -> Iterator[Feeds]:
    return (inputs.text_line(np.random.default_rng(seed), alt=False) for seed in itertools.count())


def _sentences(repo: str) -> Iterator[np.ndarray]:
    """The tokens of English sentences, from the language reference that comes with Python."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    tokenizer.no_padding()
    prose = " ".join(" ".join(topics.topics.values()).split())
    for sentence in dict.fromkeys(re.findall(r"[A-Z][a-z ,]+(?=\.)", prose)):
        if len(sentence.split()) in _SENTENCE_WORDS:
            yield np.array([tokenizer.encode(sentence).ids])


def _passages() -> Iterator[Feeds]:
    for ids in _sentences("Xenova/all-MiniLM-L6-v2"):
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def _prompts() -> Iterator[Feeds]:
    for sentence in _sentences("distilbert/distilgpt2"):
        ids = sentence[:, :-3]  # or the next token would nearly always be a full stop
        positions = np.arange(ids.size)[None]
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}


def _nearest_neighbours(embeddings: list[np.ndarray]) -> list[int]:
    directions = np.array(embeddings) / np.linalg.norm(embeddings, axis=1, keepdims=True)
    similarity = directions @ directions.T
    np.fill_diagonal(similarity, -1)
    return similarity.argmax(1).tolist()


def _read(scores: np.ndarray) -> tuple[int, ...]:
    return tuple(key for key, _ in itertools.groupby(scores[0].argmax(1)) if key != _CTC_BLANK)


_TASKS = {
    "resnet50": Task("Top class", _photos, np.argmax),
    "vit": Task("Top class", _photos, np.argmax),
    "gpt2_prefill": Task("Next token", _prompts, lambda logits: logits[0, -1].argmax()),
    "minilm": Task("Nearest neighbour", _passages, lambda x: x[0].mean(0), _nearest_neighbours),
    "ocr_rec": Task("Text", _text_lines, _read),
}


def agreement(
    models: Annotated[list[str] | None, typer.Argument(help=", ".join(_TASKS))] = None,
    precision: Annotated[list[str] | None, typer.Option(help="By default, high.")] = None,
    count: Count = 200,
    threads: arguments.Threads = 1,
    option: arguments.ProviderOptions = None,
) -> None:
    """Count the inputs on which a `matmul_precision` gives the same answer as ORT in float32."""
    if unknown := set(models or []) - set(_TASKS):
        raise typer.BadParameter(f"no task for {unknown.pop()!r}; there are {', '.join(_TASKS)}")
    precisions, options = precision or ["high"], arguments.provider_options(option)
    headings = " | ".join(f"Same with `{each}`" for each in precisions)
    print(f"| Model | Answer | Inputs | Distinct answers | {headings} |")
    print("|---|---|" + "--:|" * (2 + len(precisions)))
    for name in models or _TASKS:
        task, path = _TASKS[name], zoo.path(name)
        want = _answers(task, sessions.on_cpu(path, threads), count)
        cells = [name, task.question, len(want), len(set(want))]
        for each in precisions:
            session = sessions.on_tvm(path, threads, options | {"matmul_precision": each})
            got = _answers(task, session, count)
            cells.append(sum(ours == theirs for ours, theirs in zip(got, want, strict=True)))
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _answers(task: Task, session: Any, count: int) -> Sequence[Any]:
    examples = itertools.islice(task.examples(), count)
    return task.answers([task.keep(session.run(None, feeds)[0]) for feeds in examples])


def twins(
    models: arguments.Models = None,
    count: Count = 20,
    threads: arguments.Threads = 1,
    option: arguments.ProviderOptions = None,
) -> None:
    """Measure how far each quantised model is from its float32 twin, on ORT and with us."""
    print("| Model | ORT's distance | Ours | Ratio |\n|---|--:|--:|--:|")
    for name in arguments.models(models):
        path, model = zoo.path(name), zoo.MODELS[name]
        if not model.twin:
            continue
        twin, theirs = (sessions.on_cpu(each, threads) for each in (zoo.path(model.twin), path))
        ours = sessions.on_tvm(path, threads, arguments.provider_options(option))
        distances = []
        for seed in range(count):
            feeds = model.make_inputs(np.random.default_rng(seed), False)
            exact = twin.run(None, feeds)[:1]
            distances.append([rms_error(s.run(None, feeds)[:1], exact) for s in (theirs, ours)])
        ort, tvm = map(statistics.fmean, zip(*distances, strict=True))
        print(f"| {name} | {ort:.3g} | {tvm:.3g} | {tvm / ort:.2f} |", flush=True)
