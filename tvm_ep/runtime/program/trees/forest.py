"""A tree ensemble's nodes and votes, read from either of ONNX's spellings, and checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tvm_ep.runtime.program.recipe import Array


class MalformedTreesError(Exception):
    """Attributes that describe no trees. The message says what is wrong with them."""


class Mode(IntEnum):
    """What a node tests, in the numbering of ONNX's TreeEnsemble."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6
    LEAF = 7


_MODES = {f"BRANCH_{mode.name}".encode(): int(mode) for mode in Mode if mode < Mode.MEMBER}
_MODES[b"LEAF"] = int(Mode.LEAF)
_NOTHING = np.empty(0, np.int64)


@dataclass(frozen=True)
class Forest:
    """Nodes are numbered through all the trees, leaves included. Two may share a child."""

    roots: Array
    modes: Array
    columns: Array
    thresholds: Array
    missing_is_true: Array
    children: Array  # each node's false child and true child; a leaf's mean nothing
    member_nodes: Array  # with `members`, the categories of the nodes that test for a set
    members: Array
    targets: int
    vote_leaves: Array
    vote_targets: Array
    vote_weights: Array

    def __post_init__(self) -> None:
        columns = self.columns[self.modes != Mode.LEAF]
        _require(len(self.roots), "it has no trees")
        _require(self.targets > 0, "it has no targets or classes")
        _require_below(columns, 2**31 - 1, "a node tests column")
        _require_below(self.vote_targets, self.targets, "a leaf votes for target")


def read_by_ids(given: Mapping[str, Array], votes: str, targets: int, dtype: str) -> Forest:
    """The trees of a TreeEnsembleRegressor or a TreeEnsembleClassifier.

    `votes` is "target" or "class", with which the names of the leaves' attributes begin.
    """
    modes = _read_modes(given.get("nodes_modes", _NOTHING).tobytes())
    trees, ids, columns, false_ids, true_ids, thresholds = _lists(
        given, len(modes), "nodes", "treeids nodeids featureids falsenodeids truenodeids values"
    )
    _require(len(modes), "it has no trees")
    finder, inner = _NodeFinder(trees, ids), np.flatnonzero(modes != Mode.LEAF)
    children = np.zeros((len(modes), 2), np.int32)
    for side, child_ids in enumerate((false_ids, true_ids)):
        children[inner, side] = finder.find(trees[inner], child_ids[inner], "a child")

    count = len(given.get(f"{votes}_ids", _NOTHING))
    *places, vote_targets, weights = _lists(given, count, votes, "treeids nodeids ids weights")
    leaves = finder.find(places[0], places[1], "a leaf with a vote")
    if not (counts := (modes == Mode.LEAF)[leaves]).all():  # old converters gave others votes too
        leaves, vote_targets, weights = leaves[counts], vote_targets[counts], weights[counts]
    return Forest(
        finder.roots,
        modes,
        columns,
        thresholds.astype(dtype, copy=False),
        _missing_is_true(given, len(modes)),
        children,
        _NOTHING,
        np.empty(0, dtype),
        targets,
        leaves,
        vote_targets,
        weights.astype(dtype, copy=False),
    )


def read_by_positions(given: Mapping[str, Array], targets: int, dtype: str) -> Forest:
    """The trees of a TreeEnsemble. Each branch that ends in a leaf gets a leaf of its own."""
    count = len(modes := given.get("nodes_modes", _NOTHING))
    columns, thresholds, *branches = _lists(
        given, count, "nodes", "featureids splits falsenodeids truenodeids falseleafs trueleafs"
    )
    vote_targets, weights = _lists(
        given, len(given.get("leaf_targetids", _NOTHING)), "leaf", "targetids weights"
    )
    children, ends = np.stack(branches[:2], 1), np.stack(branches[2:], 1) != 0
    roots, votes = given.get("tree_roots", _NOTHING), children[ends]
    _require_below(modes, Mode.LEAF, "nodes_modes has the mode")
    _require_below(roots, count, "tree_roots has node")
    _require_below(children[~ends], count, "a child is node")
    _require_below(votes, len(weights), "a child is leaf")
    children[ends] = leaves = count + np.arange(len(votes))

    values, sets = given.get("membership_values", _NOTHING), np.flatnonzero(modes == Mode.MEMBER)
    is_member = ~np.isnan(values)  # NaN ends each set
    owners = np.cumsum(~is_member)[is_member]
    _require_below(owners, len(sets), "membership_values has a list for set")

    def with_leaves(array: Array, value: int = 0) -> Array:
        return np.concatenate([array, np.full((len(votes), *array.shape[1:]), value, array.dtype)])

    return Forest(
        roots,
        with_leaves(modes, Mode.LEAF),
        with_leaves(columns),
        with_leaves(thresholds.astype(dtype)),
        _missing_is_true(given, count + len(votes)),
        with_leaves(children),
        sets[owners],
        values[is_member].astype(dtype),
        targets,
        leaves,
        vote_targets[votes],
        weights[votes].astype(dtype),
    )


def _read_modes(names: bytes) -> Array:
    """Each name is followed by a zero, and no two modes' names end in the same three letters."""
    letters = np.frombuffer(names, np.uint8)
    ends = np.flatnonzero(letters == 0)
    last_three = [letters.take(ends - back, mode="clip") for back in (3, 2, 1)]
    modes, length = np.zeros(len(ends), np.uint8), 0
    for name, mode in _MODES.items():
        matches = np.all([a == b for a, b in zip(last_three, name[-3:], strict=True)], 0)
        if matches.any():
            modes[matches] = mode
            length += names.count(name + b"\0") * (len(name) + 1)
    _require(length == len(names), "nodes_modes has an unknown mode")
    return modes


class _NodeFinder:
    """Finds nodes by the id of their tree and their own."""

    def __init__(self, trees: Array, ids: Array) -> None:
        self._trees, self._ids = trees, ids
        self.roots = np.flatnonzero(np.append(True, trees[1:] != trees[:-1]))
        pairs = self._pairs(trees, ids)
        self._order = np.argsort(pairs, kind="stable")
        self._sorted = pairs[self._order]
        for node in self._order[1:][self._sorted[1:] == self._sorted[:-1]][:1]:
            raise MalformedTreesError(f"tree {trees[node]} has node {ids[node]} twice")

    @staticmethod
    def _pairs(trees: Array, ids: Array) -> Array:
        return trees << 32 | ids.astype(np.uint32)

    def find(self, trees: Array, ids: Array, role: str) -> Array:
        nodes = self.roots.take(trees, mode="clip")  # converters mostly number both in order
        nodes += ids
        nodes.clip(0, len(self._ids) - 1, out=nodes)
        wrong = np.flatnonzero((self._ids[nodes] != ids) | (self._trees[nodes] != trees))
        trees, ids = trees[wrong], ids[wrong]
        places = np.searchsorted(self._sorted[:-1], pairs := self._pairs(trees, ids))
        for lost in np.flatnonzero(self._sorted[places] != pairs)[:1]:
            raise MalformedTreesError(f"tree {trees[lost]} lacks node {ids[lost]}, which is {role}")
        nodes[wrong] = self._order[places]
        return nodes


def _lists(given: Mapping[str, Array], count: int, prefix: str, names: str) -> list[Array]:
    """Some attributes that must all have that length. A tensor may stand in for a list."""
    found = []
    for name in (f"{prefix}_{each}" for each in names.split()):
        found.append(given.get(f"{name}_as_tensor", given.get(name, _NOTHING)).ravel())
        _require(len(found[-1]) == count, f"{name} has {len(found[-1])} values, not {count}")
    return found


def _missing_is_true(given: Mapping[str, Array], count: int) -> Array:
    flags = given.get("nodes_missing_value_tracks_true", _NOTHING)[:count] == 1
    return np.pad(flags, (0, count - len(flags)))


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise MalformedTreesError(complaint)


def _require_below(values: Array, end: int, subject: str) -> None:
    for value in (values.min(), values.max()) if len(values) else ():
        _require(0 <= value < end, f"{subject} {value}, which is out of range")
