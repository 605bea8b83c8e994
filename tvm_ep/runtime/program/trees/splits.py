"""Turns each of ONNX's comparisons into one of the two tests that kernels make: see layout.py."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from tvm_ep.runtime.program.recipe import Array
from tvm_ep.runtime.program.trees.forest import Forest, MalformedTreesError, Mode
from tvm_ep.runtime.program.trees.layout import CATEGORIES_IN_A_PROBE

LOWEST, HIGHEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
"""The two keys of NaN. In 32-bit words they saturate."""

_SMALL_SET = 31  # in ORT: it has fewer members than this, and each is from 0 to below this


@dataclass(frozen=True)
class Splits:
    """A forest's nodes with the tests of kernels. It may have more nodes, but the same leaves."""

    probes: Array  # each node's; 0 for a leaf, and -1 for a node that another has taken in
    thresholds: Array
    children: Array  # each node's child that stays, and its child that jumps
    probe_columns: Array
    probe_nans: Array
    categories: Array  # for each set probe and category, the lowest and the highest key

    @property
    def first_set_probe(self) -> int:
        return len(self.probe_columns) - len(self.categories)


def splits_of(forest: Forest) -> Splits:
    """The forest must have no cycle."""
    modes, count = forest.modes, len(forest.modes)
    is_flipped = (modes <= Mode.LT) | (modes == Mode.NEQ)  # it jumps to its false child
    children = np.where(is_flipped[:, None], forest.children[:, ::-1], forest.children)

    nodes = np.flatnonzero(modes <= Mode.GT)
    limits, own, flips = forest.thresholds[nodes], modes[nodes], is_flipped[nodes]
    keys = _keys(limits) - ((own == Mode.LT) | (own == Mode.GTE))
    above_all = _keys(np.array([np.inf], limits.dtype))
    nan_jumps = forest.missing_is_true[nodes] != flips
    kinds, probe_numbers = np.unique(2 * forest.columns[nodes] + nan_jumps, return_inverse=True)

    probes, thresholds = np.zeros(count, np.int32), np.zeros(count, np.int64)
    probes[nodes] = 1 + probe_numbers
    thresholds[nodes] = np.where(np.isnan(limits), np.where(flips, LOWEST, above_all), keys)
    ordered = Splits(
        probes,
        thresholds,
        children,
        np.append(0, kinds // 2),
        np.append(LOWEST, np.where(kinds % 2, HIGHEST, LOWEST)),
        np.empty((0, CATEGORIES_IN_A_PROBE, 2), np.int64),
    )
    is_set = (modes >= Mode.EQ) & (modes <= Mode.MEMBER)
    return _with_sets(forest, ordered, is_set) if is_set.any() else ordered


def _keys(values: Array) -> Array:
    magnitudes = np.abs(values).view(f"int{8 * values.itemsize}").astype(np.int64)
    return np.where(np.signbit(values), -magnitudes, magnitudes)


def _member_keys(forest: Forest) -> Array:
    """The lowest and the highest key that count as each member of a set.

    ORT looks a large set up by a value's whole part, and compares with a small one exactly.
    """
    nodes, members = forest.member_nodes, forest.members
    is_large = np.bincount(nodes) >= _SMALL_SET
    is_large[nodes[(members < 0) | (members >= _SMALL_SET)]] = True
    truncates, keys = is_large[nodes] & (members == np.trunc(members)), _keys(members)
    lowest = np.where(truncates & (members <= 0), np.minimum(_keys(members - 1) + 1, keys), keys)
    highest = np.where(truncates & (members >= 0), np.maximum(_keys(members + 1) - 1, keys), keys)
    return np.stack([lowest, highest], 1)


def _members(forest: Forest, is_set: Array) -> tuple[Array, Array]:
    """Nodes, each with a range of keys for which it jumps. An empty set's has no row's key."""
    modes = forest.modes
    single = np.flatnonzero(is_set & (modes != Mode.MEMBER) & ~np.isnan(forest.thresholds))
    with_nan = np.flatnonzero(is_set & (modes != Mode.NEQ) & forest.missing_is_true)
    nodes = np.concatenate([forest.member_nodes, single, with_nan])
    empty = np.setdiff1d(np.flatnonzero(is_set), nodes)
    special = np.repeat([HIGHEST, LOWEST], [len(with_nan), len(empty)])
    exact = np.append(_keys(forest.thresholds[single]), special)
    return np.append(nodes, empty), np.concatenate([_member_keys(forest), np.stack([exact] * 2, 1)])


def _chains(forest: Forest, children: Array, is_set: Array) -> tuple[Array, Array]:
    """Each node's first in a chain of tests that make one set, and the children of whole chains.

    That is how converters spell a set of categories: equalities that all jump to the same child.
    """
    nodes = np.flatnonzero(is_set)
    after = children[nodes, 0]
    parents = count_parents(forest.roots, children, forest.modes != Mode.LEAF)
    goes_on = is_set[after] & (parents[after] == 1) & (children[after, 1] == children[nodes, 1])
    goes_on &= forest.columns[after] == forest.columns[nodes]
    firsts = np.arange(len(children))
    firsts[after[goes_on]] = nodes[goes_on]
    while not np.array_equal(further := firsts[firsts], firsts):
        firsts = further
    joined = children.copy()
    joined[firsts[nodes[~goes_on]], 0] = after[~goes_on]
    return firsts, joined


def _with_sets(forest: Forest, ordered: Splits, is_set: Array) -> Splits:
    """A set becomes a node for each of the set probes that hold some of its categories."""
    firsts, children = _chains(forest, ordered.children, is_set)
    nodes, keys = _members(forest, is_set)
    (columns, *categories), category_of = distinct_tuples(forest.columns[nodes], *keys.T)
    groups, bits = deal_out(columns, CATEGORIES_IN_A_PROBE)
    table = np.full((groups[-1] + 1, CATEGORIES_IN_A_PROBE, 2), LOWEST)
    table[groups, bits] = np.stack(categories, 1)

    (owners, test_groups), test_of = distinct_tuples(firsts[nodes], groups[category_of])
    masks = np.zeros(len(owners), np.int64)
    np.bitwise_or.at(masks, test_of, 1 << bits[category_of])
    is_added = np.append(False, owners[1:] == owners[:-1])
    tests = np.where(is_added, len(children) - 1 + np.cumsum(is_added), owners)

    added = (0, int(is_added.sum()))
    probes = np.pad(np.where(is_set, -1, ordered.probes), added)
    thresholds, children = np.pad(ordered.thresholds, added), np.pad(children, (added, (0, 0)))
    probes[tests], thresholds[tests] = len(ordered.probe_columns) + test_groups, masks
    children[tests] = children[owners]
    children[tests[:-1][is_added[1:]], 0] = tests[is_added]
    return dataclasses.replace(
        ordered,
        probes=probes,
        thresholds=thresholds,
        children=children,
        probe_columns=np.append(ordered.probe_columns, columns[bits == 0]),
        probe_nans=np.append(ordered.probe_nans, np.full(len(table), HIGHEST)),
        categories=table,
    )


def distinct_tuples(*fields: Array) -> tuple[list[Array], Array]:
    """The fields of the distinct tuples, in order, and the place of each given tuple among them."""
    order = np.lexsort(fields[::-1])
    ordered = [field[order] for field in fields]
    is_new = np.append(True, np.any([each[1:] != each[:-1] for each in ordered], 0))
    places = np.empty(len(order), np.int64)
    places[order] = np.cumsum(is_new) - 1
    return [each[is_new] for each in ordered], places


def deal_out(owners: Array, most: int) -> tuple[Array, Array]:
    """Cuts each run of a sorted list into groups. Returns each item's group and its place there."""
    places = (np.arange(len(owners)) - np.searchsorted(owners, owners)) % most
    return np.cumsum(places == 0) - 1, places


def count_parents(roots: Array, children: Array, is_inner: Array) -> Array:
    """The ways into each node, of which being a root is one."""
    return np.bincount(np.append(roots, children.compress(is_inner, 0)), minlength=len(children))


def descend(roots: Array, children: Array, is_inner: Array) -> tuple[Array, Array]:
    """Each node's depth by its longest path, and a tree that it is in, or -1 if it is in none."""
    waiting = count_parents(roots[:0], children, is_inner)
    depths, trees = np.zeros(len(children), np.int32), np.full(len(children), -1, np.int32)
    trees[roots] = np.arange(len(roots))
    ready, depth = np.flatnonzero((waiting == 0) & is_inner), 0
    while len(ready):
        reached, depth = children.take(ready, 0).ravel().astype(np.intp), depth + 1
        depths[reached] = depth
        np.maximum.at(trees, reached, trees[ready].repeat(2))
        np.subtract.at(waiting, reached, 1)
        ready = np.sort(reached[(waiting[reached] == 0) & is_inner[reached]])
        ready = ready[np.diff(ready, prepend=-1) != 0]
    if waiting.any():
        raise MalformedTreesError("a tree has a cycle, so a row might never reach a leaf")
    return depths, trees
