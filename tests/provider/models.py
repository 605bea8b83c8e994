"""Small models that the provider's tests share, so that each is compiled once."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnxruntime

from tests.support import parse, random
from tvm_ep.runtime.host import cpu

# ORT ignores an attribute whose name begins like this, and we decline any that we do not know.
UNSUPPORTED = "ai.onnx.ml.Binarizer<threshold=0.5, __unknown=1>"
WIDTH = 8
OTHER_CPU = "bdver2" if cpu.host().architecture == "x86_64" else "a64fx"  # needs XOP, or SVE


def matrix(seed=0, width=WIDTH):
    return np.random.default_rng(seed).standard_normal((width, width), np.float32)


def dense(weight=None):
    weight = matrix() if weight is None else weight
    width = len(weight)
    text = f"g (float[n, {width}] x) => (float[n, {width}] y) {{ a = MatMul(x, w) y = Relu(a) }}"
    return parse(text, w=weight)


def mixed():
    """An unsupported node in the middle, with a skip edge around it."""
    text = f"""g (float[n, 8] x) => (float[n, 8] y) {{
        a = MatMul(x, w)
        b = {UNSUPPORTED}(a)
        c = Mul(b, v)
        y = Add(c, a)
    }}"""
    return parse(text, w=matrix(), v=matrix(1)[0])


def lookup():
    text = "g (int64[n] ids) => (float[n, 8] y) { [embed] e = Gather(table, ids) y = Relu(e) }"
    return parse(text, table=matrix())


def broadcast():
    """The compiler assumes that the two free sizes are equal, so a 1 needs another variant."""
    text = """g (float[n, 8] x, float[m, 8] z) => (float[k, 8] y) {
        s = Add(x, z)
        y = MatMul(s, w)
    }"""
    return parse(text, w=matrix())


BRANCHES = """g (float[n, 8] x, bool c) => (float[n, 8] y) {{
    m = Neg(x)
    y = If(c) <
        then_branch = t () => (float[n, 8] p) <float[8] k = {{1,2,3,4,5,6,7,8}}> {{
            u = Mul(m, w)
            p = Add(u, k)
        }},
        else_branch = e () => (float[n, 8] q) <float[8] k = {{8,7,6,5,4,3,2,1}}> {{
            u = Mul(x, k)
            q = {last}(u)
        }}
    >
}}"""


def branches(last="Relu"):
    model = parse(BRANCHES.format(last=last), w=matrix()[0])
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


def both_ways():
    return [rows() | {"c": np.array(condition)} for condition in (True, False)]


def rows(count=3, width=WIDTH):
    return {"x": random(count, width)}


def session_options(config=None, **fields):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, str(value))
    for name, value in fields.items():
        setattr(options, name, value)
    return options


def start_python(script, *arguments, **keywords):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    root = Path(__file__).parents[2]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=root, text=True, **pipes, **keywords)


def run_python(script, *arguments, **keywords):
    """The output of a script that must succeed, in a process of its own."""
    process = start_python(script, *arguments, **keywords)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output.strip()
