import dataclasses
import json
import re
from pathlib import Path

import pytest

from tvm_ep.errors import OptionError
from tvm_ep.options import Options


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("executor", "VM", "vm"),
        ("set_output_zero_copy", False, False),
        ("set_output_zero_copy", "FALSE", False),
        ("trust_context", 1, True),
        ("exclude_ops", "Relu, Add /a/b", ("Relu", "Add", "/a/b")),
        ("exclude_ops", ["Relu", "a name"], ("Relu", "a name")),
        ("exclude_ops", "123", ("123",)),
        ("exclude_ops", [], ()),
        ("target", "llvm -mcpu=haswell", "llvm -mcpu=haswell"),
        ("target", "Host", ""),
        ("cache_dir", Path("/a b/é"), Path("/a b/é")),
        ("tuning_file_path", None, None),
    ],
)
def test_a_value_may_be_a_string_or_a_python_value(name, value, expected):
    assert getattr(Options.parse({name: value}), name) == expected


def test_a_target_dict_becomes_json():
    target = {"kind": "llvm", "mcpu": "haswell"}
    assert json.loads(Options.parse({"target": target}).target) == target


@pytest.mark.parametrize("shapes", ["[1 3] []", "[1,3], []", [[1, 3], []], ((1, 3), ())])
def test_input_shapes_has_several_spellings(shapes):
    options = Options.parse({"input_names": "a b", "input_shapes": shapes})
    assert options.input_shapes == ((1, 3), ())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"executer": "vm"}, "'executer'; did you mean 'executor'"),
        ({"xyz": 1}, "choose from executor, "),
        ({"executor": "relay"}, "executor cannot be 'relay': it must be graph or vm"),
        ({"profile": "yes"}, "profile cannot be 'yes': it must be true or false"),
        ({"input_names": "a", "input_shapes": "[1 -3]"}, "input_shapes cannot be"),
        ({"input_names": "a b", "input_shapes": "[1 3]"}, "2 names and input_shapes has 1"),
    ],
)
def test_a_bad_option_is_named_with_its_remedy(values, message):
    with pytest.raises(OptionError, match=message):
        Options.parse(values)


def test_the_manual_lists_every_option():
    manual = (Path(__file__).parents[1] / "docs" / "options.md").read_text()
    listed = set(re.findall(r"^\| `(\w+)`", manual, re.MULTILINE))
    assert {field.name for field in dataclasses.fields(Options)} - {"given"} <= listed
