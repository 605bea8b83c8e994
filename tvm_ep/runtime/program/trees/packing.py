"""Packs a forest into the one weight that its kernel reads, as layout.py describes it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tvm_ep.runtime.program.program import ALIGNMENT
from tvm_ep.runtime.program.recipe import Array
from tvm_ep.runtime.program.trees.forest import Forest, Mode
from tvm_ep.runtime.program.trees.layout import (
    CYCLES_OF_A_STEP,
    MOST_EDGES_IN_A_RANK,
    MOST_LEAVES_FOR_MASKS,
    MOST_RANKS_FOR_BUNDLES,
    RANKS_IN_A_SHUFFLE,
    TREES_IN_A_BUNDLE,
    Header,
    TestByte,
)
from tvm_ep.runtime.program.trees.splits import (
    Splits,
    count_parents,
    deal_out,
    descend,
    distinct_tuples,
    splits_of,
)

_MOST_ROOM_FOR_A_VOTE = 64  # in a table with a place for every leaf and target
_SMALL_VOTE_TABLE = 1 << 22
_PROBES_FOR_A_STEP = 4  # that can be made in the time that a step without a branch saves
_EXTREMES = {"MIN": np.fmin, "MAX": np.fmax}

_Parts = dict[Header, int | Array]


class UnsuitableTreesError(Exception):
    """Valid trees that are better left to ORT. The message is the reason."""


@dataclass(frozen=True)
class PackedForest:
    """The weight, and the few facts about it on which code depends."""

    array: Array
    word: str
    votes_per_leaf: int  # 1 if each tree votes for one target only, and otherwise all the targets
    columns: int  # that a row must have

    @property
    def is_sparse(self) -> bool:
        """Whether the trees test so many columns that a row passes few of them."""
        return bool(self.array[Header.PROBES] > _PROBES_FOR_A_STEP * self.array[Header.STEPS] + 16)


def pack(forest: Forest, aggregate: str) -> PackedForest:
    depths, trees = descend(forest.roots, forest.children, forest.modes != Mode.LEAF)
    splits = splits_of(forest)
    if len(splits.categories):
        depths, trees = descend(forest.roots, splits.children, splits.probes > 0)
    inner, leaves = np.flatnonzero(splits.probes > 0), np.flatnonzero(splits.probes == 0)
    are_apart = _are_apart(forest.roots, trees, splits.children.take(inner, 0), inner, leaves)

    # Trees for the same target come together, and keep their order, as the sums' bits depend on it.
    groups = _target_of_each_tree(forest, trees) if are_apart else None
    width = forest.targets if groups is None else 1
    groups = np.zeros(len(forest.roots), np.int64) if groups is None else groups
    order = np.argsort(groups, kind="stable")
    roots, trees = forest.roots[order], np.argsort(order).astype(np.int32)[trees]
    inner = inner[np.lexsort((depths[inner], trees[inner]))]
    leaves = leaves[np.argsort(trees[leaves], kind="stable")]
    numbers = np.zeros(len(trees), np.int32)  # of a leaf among the leaves, and so too of the others
    numbers[inner], numbers[leaves] = np.arange(len(inner)), np.arange(len(leaves))

    probe_bits = len(splits.probe_columns).bit_length()
    fits = (len(roots) + 2 * len(inner)).bit_length() + probe_bits <= 32
    word = "int32" if fits and forest.thresholds.dtype == np.float32 else "int64"
    typical, deepest = float(depths[leaves].mean()), int(depths[leaves].max())
    parts: _Parts = {
        Header.TREES: len(roots),
        **dict.fromkeys((Header.STEPS, Header.FEWEST_STEPS), int((typical + 1) * len(roots))),
        Header.PROBES: len(splits.probe_columns),
        Header.FIRST_SET_PROBE: splits.first_set_probe,
        Header.PROBE_BITS: probe_bits,
        Header.LEAST_STEPS: deepest if deepest < typical + 1 else int(0.7 * typical),
        Header.COLUMN_TABLE: splits.probe_columns.astype(np.int32),
        Header.NAN_TABLE: _as_words(splits.probe_nans, word),
        Header.CATEGORY_TABLE: _as_words(splits.categories, word),
        Header.TREE_TABLE: _starts(groups[order], forest.targets // width),
        Header.VOTE_TABLE: _votes(forest, leaves, numbers, width, aggregate),
        Header.PLACE_TABLE: _places(splits, roots, inner, numbers, probe_bits, word),
    }
    first_leaves = _starts(trees[leaves], len(roots))
    if are_apart and _suits_masks(splits, roots, inner, first_leaves):
        labels = numbers - first_leaves[trees]
        parts |= _mask_tables(splits, inner, labels, word)
        first_tests = _starts(trees[inner], len(roots))
        parts[Header.START_TABLE] = np.stack([first_tests, first_leaves], 1)
        parts |= _bundle_tables(parts, trees[inner], first_tests)
    return PackedForest(_joined(parts), word, width, int(splits.probe_columns.max()) + 1)


def _are_apart(roots: Array, trees: Array, children: Array, inner: Array, leaves: Array) -> bool:
    """Whether each node is in exactly one tree."""
    own_roots = np.array_equal(trees[roots], np.arange(len(roots)))
    own_children = (trees[children] == trees[inner, None]).all()
    return bool(own_roots and own_children and trees[leaves].min() >= 0)


def _target_of_each_tree(forest: Forest, trees: Array) -> Array | None:
    """The one target that each tree votes for, or None if some tree votes for several."""
    targets, voters = np.zeros(len(forest.roots), np.int32), trees[forest.vote_leaves]
    targets[voters] = forest.vote_targets
    return targets if np.array_equal(targets[voters], forest.vote_targets) else None


def _starts(owners: Array, count: int) -> Array:
    """Where each of that many owners starts in a sorted list, and where the last one ends."""
    return np.searchsorted(owners, np.arange(count + 1)).astype(np.int32)


def _as_words(keys: Array, word: str) -> Array:
    return keys.clip(np.iinfo(word).min, np.iinfo(word).max).astype(word)


def _votes(forest: Forest, leaves: Array, numbers: Array, width: int, aggregate: str) -> Array:
    """No vote is -0 in a sum and NaN in an extreme, so a result shows whether it has had one."""
    weights, size = forest.vote_weights, len(leaves) * width
    if size > max(_MOST_ROOM_FOR_A_VOTE * len(weights), _SMALL_VOTE_TABLE):
        raise UnsuitableTreesError("ORT is faster when each leaf votes for a few of many targets")
    if aggregate in _EXTREMES and np.isnan(weights).any():
        raise UnsuitableTreesError("a leaf's weight is NaN")
    places = numbers[forest.vote_leaves].astype(np.int64)
    if forest.targets == 1:  # ORT then takes a leaf's first vote only, or else its threshold
        places, firsts = np.unique(places, return_index=True)
        table = forest.thresholds[leaves]
        table[places] = weights[firsts]
        return table
    if width > 1:
        places *= width
        places += forest.vote_targets
    table = np.full(size, np.nan if aggregate in _EXTREMES else -0.0, weights.dtype)
    with np.errstate(all="ignore"):
        _EXTREMES.get(aggregate, np.add).at(table, places, weights + 0)
    return table


def _places(
    splits: Splits, roots: Array, inner: Array, numbers: Array, probe_bits: int, word: str
) -> Array:
    """A node has a place for each way into it, so that every node's children are neighbours."""
    nodes = np.append(roots, splits.children.take(inner, 0))
    probes, own = splits.probes[nodes], numbers[nodes].astype(word)
    table = np.empty((len(nodes), 2), word)
    table[:, 0] = np.where(probes == 0, own, _as_words(splits.thresholds, word)[nodes])
    following = np.where(probes == 0, np.arange(len(nodes), dtype=word), len(roots) + 2 * own)
    table[:, 1] = following << probe_bits | probes
    return table


def _suits_masks(splits: Splits, roots: Array, inner: Array, first_leaves: Array) -> bool:
    """Whether labels fit a byte, and each stands for one chain of nodes that stay."""
    if not len(inner) or np.diff(first_leaves).max() > MOST_LEAVES_FOR_MASKS:
        return False
    parents = count_parents(roots, splits.children, splits.probes > 0)
    return bool((parents[splits.children[inner, 0]] == 1).all() and (parents[roots] == 1).all())


def _mask_tables(splits: Splits, inner: Array, leaf_labels: Array, word: str) -> _Parts:
    ends = np.arange(len(splits.probes))
    ends[inner] = splits.children[inner, 0]
    while not np.array_equal(further := ends[ends], ends):
        ends = further
    labels = leaf_labels[ends]

    probes, thresholds = splits.probes[inner], splits.thresholds[inner]
    is_set = probes >= splits.first_set_probe
    (owners, edges), edge_of = distinct_tuples(probes, np.where(is_set, 0, thresholds))
    ranks, places = deal_out(owners, MOST_EDGES_IN_A_RANK)
    firsts = _starts(ranks, ranks[-1] + 1)
    tests = np.empty((len(inner), 2), np.int32)
    tests[:, 0] = ranks[edge_of]
    fields = tests.view(np.int8)
    fields[:, TestByte.THRESHOLD] = np.where(is_set, 0, places[edge_of] - 128)
    fields[:, TestByte.BITS] = np.where(is_set, thresholds, -1)
    fields[:, TestByte.LABEL] = labels[inner]
    fields[:, TestByte.JUMP_LABEL] = labels[splits.children[inner, 1]]
    table = np.stack([owners[firsts[:-1]], firsts[:-1], np.diff(firsts)], 1)
    return {
        Header.RANKS: len(table),
        Header.EDGES: len(edges),
        Header.TESTS: len(tests),
        Header.RANK_TABLE: table.astype(np.int32),
        Header.EDGE_TABLE: _as_words(edges, word),
        Header.TEST_TABLE: tests,
    }


def _bundle_tables(parts: _Parts, trees: Array, first_tests: Array) -> _Parts:
    """The tables with which one row goes by masks, unless it had better walk."""
    counts = np.diff(first_tests)
    longest = np.maximum.reduceat(counts, np.arange(0, len(counts), TREES_IN_A_BUNDLE))
    starts = np.append(0, np.cumsum(np.maximum(longest, 1))).astype(np.int32)
    ranks, edges, length = int(parts[Header.RANKS]), int(parts[Header.EDGES]), int(starts[-1])
    cycles = length * (4 + ranks // RANKS_IN_A_SHUFFLE) + 25 * ranks + edges // 6 + 3 * len(counts)
    if ranks > MOST_RANKS_FOR_BUNDLES or cycles // CYCLES_OF_A_STEP >= parts[Header.STEPS]:
        return {}
    table = np.zeros((length, 1 + len(TestByte), TREES_IN_A_BUNDLE), np.int8)
    # The tests that fill up a small tree are zeros, which can only change label 0 to itself.
    bundles, lanes = np.divmod(trees, TREES_IN_A_BUNDLE)
    places = starts[bundles] + np.arange(len(trees)) - first_tests[trees]
    table[places, :, lanes] = np.asarray(parts[Header.TEST_TABLE]).view(np.int8)[:, [0, *TestByte]]
    return {
        Header.FEWEST_STEPS: cycles // CYCLES_OF_A_STEP,
        Header.BUNDLE_START_TABLE: starts,
        Header.BUNDLE_TABLE: table,
    }


def _joined(parts: Mapping[Header, int | Array]) -> Array:
    header = np.zeros(len(Header), np.int64)
    pieces, size = [header.view(np.uint8)], header.nbytes
    for field, part in parts.items():
        if isinstance(part, int):
            header[field] = part
            continue
        gap = np.zeros(-size % ALIGNMENT, np.uint8)
        pieces += gap, part.ravel().view(np.uint8)
        header[field] = size + gap.nbytes
        size += gap.nbytes + part.nbytes
    return np.concatenate([*pieces, np.zeros(-size % ALIGNMENT, np.uint8)]).view(np.int64)
