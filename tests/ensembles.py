"""Random tree ensembles in both of ONNX's spellings, and rows that land on their thresholds."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from onnx import numpy_helper

from tests.support import node_model

COLUMNS = 6
MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
_SPECIAL = (0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45, 3.4e38)


@dataclass
class Node:
    mode: str = "LEAF"
    column: int = 0
    values: tuple = (0.0,)  # the threshold, or the categories
    missing_is_true: bool = False
    children: tuple = ()  # the true one first
    votes: dict = field(default_factory=dict)


def ml_model(op_type, *arguments, version=3, **node):
    """A model of one node of ai.onnx.ml, whose inputs may have any number of rows."""
    model, _ = node_model(op_type, *arguments, domain="ai.onnx.ml", **node)
    model.opset_import[1].version = version
    for info in model.graph.input:
        if len(dims := info.type.tensor_type.shape.dim) > 1:
            dims[0].dim_param = "rows"
    return model


def values(rng, shape, dtype="float32"):
    """Mostly a few whole numbers and quarters, so that rows often equal thresholds."""
    kinds = (
        rng.integers(-3, 40, shape),
        rng.integers(-8, 8, shape) / 4,
        rng.standard_normal(shape),
        rng.choice(_SPECIAL, shape),
    )
    if "int" in dtype:
        return kinds[0].astype(dtype)
    return np.choose(rng.choice(4, shape, p=[0.3, 0.35, 0.25, 0.1]), kinds).astype(dtype)


def grow(rng, leaves, vote, modes=MODES, dtype="float32"):
    """A tree with that many leaves, each with the votes that `vote()` gives."""
    if leaves == 1:
        return Node(votes=vote())
    mode, first = rng.choice(modes), rng.integers(1, leaves)
    drawn = values(rng, 1, dtype)
    if mode == "MEMBER":  # ORT takes only whole numbers
        drawn = values(rng, rng.choice([1, 2, 3, 11]), "int64").astype(dtype)
    children = tuple(grow(rng, count, vote, modes, dtype) for count in (first, leaves - first))
    return Node(mode, int(rng.integers(COLUMNS)), tuple(drawn), rng.random() < 0.3, children)


def by_ids(trees, votes="target", dtype="float32"):
    """The attributes of the older operators. A set is a chain of equalities, as LightGBM's is."""
    lists = defaultdict(list)

    def add(node, tree, start):
        first, count = len(lists["nodes_modes"]), len(node.values)
        for value in node.values:
            mode = "BRANCH_" + node.mode.replace("MEMBER", "EQ") if node.children else "LEAF"
            number = len(lists["nodes_modes"]) - start
            own = {"treeids": tree, "nodeids": number, "modes": mode, "featureids": node.column}
            own |= {"values": float(value), "missing_value_tracks_true": int(node.missing_is_true)}
            own |= {"truenodeids": 0, "falsenodeids": number + 1 if node.children else 0}
            for name, each in own.items():
                lists[f"nodes_{name}"].append(each)
        for target, weight in node.votes.items():
            own = {"treeids": tree, "nodeids": first - start, "ids": target, "weights": weight}
            for name, each in own.items():
                lists[f"{votes}_{name}"].append(each)
        if node.children:
            true, false = (add(child, tree, start) for child in node.children)
            lists["nodes_truenodeids"][first : first + count] = [true] * count
            lists["nodes_falsenodeids"][first + count - 1] = false
        return first - start

    for number, root in enumerate(trees):
        add(root, number, len(lists["nodes_modes"]))
    if dtype == "float64":
        for name in ("nodes_values", f"{votes}_weights"):
            lists[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(lists.pop(name)))
    return dict(lists)


def by_positions(trees, dtype="float32"):
    """The attributes of TreeEnsemble. Each leaf must have one vote, and no tree be only a leaf."""
    lists = defaultdict(list)

    def add(node):
        if not node.children:
            ((target, weight),) = node.votes.items()
            lists["leaf_targetids"].append(target)
            lists["leaf_weights"].append(weight)
            return len(lists["leaf_weights"]) - 1
        for side, number in zip(("true", "false"), [*map(add, node.children)], strict=True):
            lists[f"nodes_{side}nodeids"].append(number)
        for side, child in zip(("true", "false"), node.children, strict=True):
            lists[f"nodes_{side}leafs"].append(int(not child.children))
        lists["nodes_modes"].append(MODES.index(node.mode))
        lists["nodes_featureids"].append(node.column)
        lists["nodes_splits"].append(node.values[0])
        lists["nodes_missing_value_tracks_true"].append(int(node.missing_is_true))
        if node.mode == "MEMBER":
            lists["membership_values"] += [*node.values, np.nan]
        return len(lists["nodes_modes"]) - 1

    lists["tree_roots"] = [add(root) for root in trees]
    for name in lists.keys() & {"nodes_modes", "nodes_splits", "leaf_weights", "membership_values"}:
        kind = "uint8" if name == "nodes_modes" else dtype
        lists[name] = numpy_helper.from_array(np.array(lists[name], kind))
    return dict(lists)
