"""ONNX's node tests, from the installed package, as far as ORT's CPU provider passes them."""

import dataclasses
import functools
import re
import sys
import warnings
from typing import Annotated, Any

import numpy as np
import onnx
import typer
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from benchmarks import arguments, harness
from benchmarks.harness import Case, Run, Way

# The inputs that hold shapes, axes, counts or scales. The node tests feed them at run time,
# where real models have constants.
_STRUCTURAL_INPUTS = {
    "AffineGrid": (1,),
    "BlackmanWindow": (0,),
    "CenterCropPad": (1,),
    "Col2Im": (1, 2),
    "ConstantOfShape": (0,),
    "CumProd": (1,),
    "CumSum": (1,),
    "DFT": (1, 2),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "MaxUnpool": (2,),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reduce": (1,),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Squeeze": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Unsqueeze": (1,),
    "Upsample": (1,),
}
_MIN_ABSOLUTE_TOLERANCE = 1e-6  # ORT itself misses the tests' 1e-7 now and then


@functools.cache
def node_cases() -> tuple[Case, ...]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow and divide by zero on purpose
        tests = load_model_tests(kind="node")
    return tuple(sorted(map(_to_case, tests), key=lambda case: case.name))


def with_constant_structure(case: Case) -> Case:
    """The same case, with its shape, axes and scales inputs turned into initializers."""
    model = onnx.load_from_string(case.model)
    run, graph = case.runs[0], model.graph
    structural = {
        node.input[position]
        for node in graph.node
        for position in _STRUCTURAL_INPUTS.get(re.sub("^Reduce.*", "Reduce", node.op_type), ())
        if position < len(node.input)
    }
    for value in list(graph.input):
        if value.name in structural and value.name in run.feeds:
            graph.initializer.append(numpy_helper.from_array(run.feeds[value.name], value.name))
            graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)  # before it, each initializer had to be an input
    feeds = {name: value for name, value in run.feeds.items() if name not in structural}
    return dataclasses.replace(
        case, model=model.SerializeToString(), runs=(Run(feeds, run.expected),)
    )


def main(
    pattern: Annotated[str, typer.Argument(help="A regular expression for the names.")] = "",
    option: arguments.ProviderOptions = None,
    strict_only: Annotated[bool, typer.Option(help="Only the run with no fallback.")] = False,
    every: Annotated[int, typer.Option(min=1, help="Take only every n-th case.")] = 1,
    jobs: arguments.Jobs = 1,
    verbose: arguments.Verbose = False,
) -> None:
    """Run ONNX's node tests as they are, then with constant shapes and no CPU fallback."""
    options = arguments.provider_options(option)
    cases = [case for case in node_cases() if re.search(pattern, case.name)][::every]
    passable = _passed_by_ort(cases, jobs)
    print(f"ORT's CPU provider passes {len(passable)} of {len(cases)} cases.\n", flush=True)
    ways = {} if strict_only else {"As they are": (passable, Way(options))}
    constant = _passed_by_ort([with_constant_structure(case) for case in passable], jobs)
    ways["With no fallback"] = constant, Way(options, fallback=False)
    failed = False
    for title, (chosen, way) in ways.items():
        outcomes = harness.run_cases(chosen, way, title, jobs)
        print(harness.summarise(title, outcomes, verbose), flush=True)
        failed |= any(outcome.failed for outcome in outcomes)
    sys.exit(int(failed))


def _passed_by_ort(cases: list[Case], jobs: int) -> list[Case]:
    outcomes = harness.run_cases(cases, harness.ON_CPU, "ORT", jobs)
    return [outcome.case for outcome in outcomes if not outcome.failed]


def _to_case(test: Any) -> Case:
    graph = test.model.graph
    runs = tuple(
        Run(_by_name(graph.input, inputs), _by_name(graph.output, outputs))
        for inputs, outputs in test.data_sets
    )
    operators = {node.op_type for node in graph.node} - {"Constant"}
    group = operators.pop() if len(operators) == 1 else test.name.split("_")[1] + " (expanded)"
    tolerances = {"rtol": test.rtol, "atol": max(test.atol, _MIN_ABSOLUTE_TOLERANCE)}
    assert_right = functools.partial(_assert_right, **tolerances)
    return Case(test.name, group, test.model.SerializeToString(), runs, assert_right)


def _by_name(declared: Any, values: Any) -> dict[str, Any]:
    return {info.name: _to_numpy(value) for info, value in zip(declared, values, strict=False)}


def _to_numpy(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_to_numpy(item) for item in value]
    return None if value is None else np.asarray(value)


def _assert_right(got: Any, want: Any, *, name: str, rtol: float, atol: float) -> None:
    if want is None:
        assert got is None, f"{name}: wanted an empty optional"
    elif isinstance(want, list):
        assert len(got) == len(want), f"{name}: got {len(got)} tensors, wanted {len(want)}"
        for got_item, want_item in zip(got, want, strict=True):
            _assert_right(got_item, want_item, name=name, rtol=rtol, atol=atol)
    elif want.dtype.kind in "OU":
        np.testing.assert_array_equal(got.astype(str), want.astype(str), err_msg=name)
    elif want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol, atol, err_msg=name, strict=True)
    else:
        np.testing.assert_array_equal(got, want, err_msg=name, strict=True)
