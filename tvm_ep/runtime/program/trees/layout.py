"""The layout of a packed forest, which its kernel reads. Context models store it.

A kernel compares no floats. A row's values first become *probes*, which are integers:

- Probe 0 is the lowest integer, so it passes no test.
- An ordered probe is one column's *key*: an integer in the order of the floats, with both zeros
  alike. NaN is the lowest integer or the highest, so a column may have two such probes.
- A set probe has a bit for each of a few categories of one column.

A node *jumps* if its ordered probe exceeds its threshold, or if its set probe shares a bit with it.
Otherwise it *stays*. A *word* is 32 bits, or 64 for float64 rows and for the very largest forests.
"""

from enum import IntEnum

VERSION = 1

AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # in the numbering of ONNX's TreeEnsemble

CATEGORIES_IN_A_PROBE = 7  # so that it is never negative as a signed byte
MOST_LEAVES_FOR_MASKS = 256
MOST_EDGES_IN_A_RANK = 255
CYCLES_OF_A_STEP = 6  # of a walk, by which it is weighed against masks
TREES_IN_A_BUNDLE = 64
RANKS_IN_A_SHUFFLE = 16
MOST_RANKS_FOR_BUNDLES = 128


class Header(IntEnum):
    """The int64s with which a packed forest begins: counts, and then the tables' byte offsets."""

    TREES = 0
    STEPS = 1  # roughly, the nodes that a row passes in all
    PROBES = 2
    FIRST_SET_PROBE = 3
    PROBE_BITS = 4  # the low bits of a link
    LEAST_STEPS = 5  # that every walk takes before any is asked whether it has arrived
    RANKS = 6  # the bytes that masks make of a row; 0 if the trees do not suit masks
    EDGES = 7
    TESTS = 8

    COLUMN_TABLE = 9  # int32, for each probe
    NAN_TABLE = 10  # a word for each probe: the key of NaN
    CATEGORY_TABLE = 11  # words: the lowest and the highest key of each set probe's categories
    TREE_TABLE = 12  # int32: the first tree that votes for each group of targets, and the end
    VOTE_TABLE = 13  # floats: each leaf's votes for its tree's group of targets
    # Two words for each place that a walk can be at, with the roots first. One is a threshold, and
    # the other a link: the place of the child that stays, above the probe. The child that jumps
    # comes next. A leaf links to itself with probe 0, and has its number for a threshold.
    PLACE_TABLE = 14

    # A rank counts the edges that an ordered probe exceeds, less 128; or it is a set probe.
    RANK_TABLE = 15  # int32: each rank's probe, first edge and number of edges
    EDGE_TABLE = 16  # words
    START_TABLE = 17  # int32: each tree's first test and first leaf, and the ends
    TEST_TABLE = 18  # for each node, parents first: its rank's number as an int32, and `TestByte`

    # The same tests for one row, with those of a bundle of trees side by side.
    FEWEST_STEPS = 19  # what a lone row costs, in steps; less than `STEPS` if there are bundles
    BUNDLE_START_TABLE = 20  # int32: each bundle's first test, and the end
    BUNDLE_TABLE = 21  # for each test, a byte a tree for the rank's number and for each `TestByte`


class TestByte(IntEnum):
    """The bytes of a test. A node's *label* is the leaf that a row reaches by staying from it on.

    A row that has the node's label takes `JUMP_LABEL` if `rank & BITS > THRESHOLD`.
    """

    THRESHOLD = 4
    BITS = 5
    LABEL = 6
    JUMP_LABEL = 7


TEST_BYTES = 8
