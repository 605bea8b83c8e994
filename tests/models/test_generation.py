"""SmolLM2-135M through onnxruntime-genai, and as a session of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import generation, zoo
from tests.support import tvm_session

pytestmark = pytest.mark.models
EXAMPLE = Path(__file__).parents[2] / "examples" / "chat.py"


def test_the_float32_model_writes_the_greedy_text_of_the_cpu_provider():
    og = pytest.importorskip("onnxruntime_genai")
    folder = generation.folder("fp32")
    theirs, ours = (generation.load(folder, 2, options) for options in (None, {}))
    prompt = og.Tokenizer(theirs).encode("A compiler is a program that translates source code into")
    expected, actual = (generation.generate(model, prompt, 64, 512)[0] for model in (theirs, ours))
    assert actual == expected
    assert len(set(actual)) > 10


def test_the_example_answers_and_remembers():
    pytest.importorskip("onnxruntime_genai")
    command = [sys.executable, EXAMPLE, generation.folder("fp32")]
    questions = "What is the capital of France?\nWhich river flows through that city?\n"
    chat = subprocess.run(command, input=questions, capture_output=True, text=True, check=True)
    _, first, second, _ = chat.stdout.split("> ")
    assert "Paris" in first
    assert "Seine" in second


@pytest.mark.parametrize("stem", ["chat", "chat_q4"])
def test_one_partition_and_one_compile_serve_every_prompt_past_and_batch(stem):
    session = tvm_session(str(zoo.path(f"{stem}_decode")))
    for phase in ("prefill", "decode"):
        for alt in (False, True):
            session.run(None, zoo.feeds(f"{stem}_{phase}", alt))
    report = session.report()
    assert (report.partitions, report.compiles + report.cache_hits) == (1, 1)
