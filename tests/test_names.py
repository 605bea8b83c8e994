"""A newcomer who searches for a class finds one."""

import ast
from collections import Counter
from pathlib import Path

import tvm_ep


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in Path(tvm_ep.__file__).parent.rglob("*.py"))
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
