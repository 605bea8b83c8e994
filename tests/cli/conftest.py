from dataclasses import dataclass

import onnx
import pytest

from tests.support import parse, random
from tvm_ep.cli import main


@dataclass
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture
def tvm_ep(capfd, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Finished(stopped.value.code, *capfd.readouterr())

    return command


@pytest.fixture
def dense():
    graph = """dense (float[rows, 32] x, float[rows, 48] skip) => (float[rows, 48] file) {
        product = MatMul(x, w)
        file = Add(product, skip)
    }"""
    return parse(graph, w=random(32, 48))


@pytest.fixture
def model(dense, tmp_path):
    path = tmp_path / "mes modèles" / "couche dense.onnx"
    path.parent.mkdir()
    onnx.save(dense, path)
    return path
