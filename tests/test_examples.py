"""Each example, and the README's code, runs on TVM and prints what it should."""

import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import assert_close, assert_on_tvm, cpu_session, parse, random

ROOT = Path(__file__).parents[1]


def run_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_zero_copy(capsys):
    assert_on_tvm(run_example("zero_copy")["session"])
    assert "swish(-1) = -0.2689\nswish(0) = 0.0000\nswish(2) = 1.7616" in capsys.readouterr().out


def test_training_follows_numpy_step_by_step():
    example = run_example("training")
    assert_on_tvm(example["session"])
    w1, b1, w2, b2 = weights = [w.astype(float) for w in example["initial_weights"]().values()]
    losses = []
    for number in range(example["STEPS"]):
        x, labels = example["batch"](number).values()
        hidden = np.maximum(x @ w1 + b1, 0)
        powers = np.exp(hidden @ w2 + b2)
        chances = powers / powers.sum(axis=1, keepdims=True)
        losses.append(-np.log(chances[labels == 1]).mean())
        d_logits = chances - labels
        d_sums = d_logits @ w2.T * (hidden > 0)
        gradients = x.T @ d_sums, d_sums.sum(axis=0), hidden.T @ d_logits, d_logits.sum(axis=0)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= example["RATE"] * gradient
    np.testing.assert_allclose(example["losses"], losses, rtol=1e-4)
    assert losses[-1] < 0.6 * losses[0]
    np.testing.assert_allclose(example["weights"]["w2"], w2, atol=1e-5)
    report = example["session"].report()
    assert report.partitions == 1
    assert report.arena_bytes - report.layer_scope_bytes < w1.size * 4 / 5  # no copy of them


def test_shared_context(capsys):
    example = run_example("shared_context")
    assert_on_tvm(example["session"])
    assert example["session"].report().compiles == 0
    assert_close(example["y"][0], np.tanh(example["weight"].sum(axis=0)))
    sizes = re.findall(r"(\d+) bytes  deploy/", capsys.readouterr().out)
    assert len(sizes) == 3
    assert sum(map(int, sizes)) < 1.5 * example["weight"].nbytes


@pytest.mark.models
def test_sentence_embeddings(capsys):
    pytest.importorskip("tokenizers")
    assert_on_tvm(run_example("sentence_embeddings")["session"])
    assert "Knead the dough" in capsys.readouterr().out.splitlines()[0]


@pytest.mark.models
def test_patch_a_library(capsys):
    pytest.importorskip("magika")
    report = run_example("patch_a_library")["magika"]._onnx_session.report()
    assert len(report.fallbacks) < len(report.nodes) / 2
    assert "This file is python" in capsys.readouterr().out


@pytest.mark.models
def test_scikit_learn(capsys):
    pytest.importorskip("skl2onnx")
    assert_on_tvm(run_example("scikit_learn")["session"])
    assert "45 of 45 are as scikit-learn has them" in capsys.readouterr().out


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("index", range(len(python_blocks("README.md"))))
def test_the_readmes_code(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse("g (float[n, 64] x) => (float[n, 48] y) { y = MatMul(x, w) }", w=random(64, 48))
    onnx.save(model, "model.onnx")
    feeds = {"x": random(5, 64)}
    names = {"feeds": feeds}
    exec(python_blocks("README.md")[index], names)
    assert names["session"].get_providers()[0] == "tvm"
    assert_close(names["session"].run(None, feeds)[0], cpu_session(model).run(None, feeds)[0])


def test_every_link_in_the_manual_leads_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("[a-z]*/README.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
