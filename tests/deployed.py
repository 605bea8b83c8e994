"""The context model that the checks of other systems run from C, and the answer that it must give.

python -m tests.deployed make FOLDER CPU
run_context ... 300 64 | python -m tests.deployed compare
"""

import sys
from pathlib import Path

import numpy as np
import onnx

from tests.provider.models import dense, matrix
from tests.support import assert_close, cpu_session
from tvm_ep.precompile import compile_models

SHAPE = 300, 64
MODEL = dense(matrix(width=SHAPE[1]))


def make(folder, target):
    onnx.save(MODEL, source := Path(folder, "modèle.onnx"))
    compile_models([source], folder, targets=[target])


def compare():
    (expected,) = cpu_session(MODEL).run(None, {"x": np.ones(SHAPE, np.float32)})
    assert_close(np.array(sys.stdin.read().split(), np.float32).reshape(SHAPE), expected)
    print("The C program gives ORT's answer.")


if __name__ == "__main__":
    {"make": make, "compare": compare}[sys.argv[1]](*sys.argv[2:])
