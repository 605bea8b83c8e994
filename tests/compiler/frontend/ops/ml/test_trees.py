import numpy as np
import pytest
from onnx import helper

from tests.ensembles import COLUMNS, MODES, Node, by_ids, by_positions, grow, ml_model, values
from tests.provider.exporting import export, load, used_stored_code
from tests.support import assert_on_tvm, check, cpu_session, next_generator, strategies, tvm_session
from tvm_ep.runtime.host import cpu
from tvm_ep.runtime.program.trees import packing
from tvm_ep.runtime.program.trees.forest import read_by_ids
from tvm_ep.runtime.program.trees.layout import Header

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def voter(rng, targets, low=-1.0, high=1.0, chance=1.0):
    """Draws a leaf's votes: one for each of the targets, with that chance."""
    return lambda: {
        int(target): float(np.float32(rng.uniform(low, high)))
        for target in targets
        if rng.random() < chance
    }


def batches(rng, dtype="float32", counts=(1, 3, 70, 700)):
    """Few rows are walked, and many go by masks if the trees are small."""
    return [{"x0": values(rng, (count, COLUMNS), dtype)} for count in counts]


def example(dtype="float32"):
    return np.zeros((1, COLUMNS), dtype)


def regressor(trees, targets=1, dtype="float32", **attributes):
    attributes = by_ids(trees, dtype=dtype) | attributes
    return ml_model("TreeEnsembleRegressor", example(dtype), n_targets=targets, **attributes)


def classifier(trees, labels, dtype="float32", **attributes):
    attributes |= by_ids(trees, "class", dtype)
    attributes["classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"] = (
        labels
    )
    return ml_model("TreeEnsembleClassifier", example(dtype), outputs=2, **attributes)


def read_by_ids_of(trees):
    lists = by_ids(trees)
    modes = "".join(f"{mode}\0" for mode in lists.pop("nodes_modes")).encode()
    given = {name: np.array(each) for name, each in lists.items()}
    return read_by_ids(
        given | {"nodes_modes": np.frombuffer(modes, "uint8")}, "target", 1, "float32"
    )


def forest(rng, vote, count=9, most_leaves=40, **growth):
    return [grow(rng, rng.integers(1, most_leaves), vote, **growth) for _ in range(count)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_random_forests_give_orts_bits_and_share_one_compile(dtype):
    rng, compiles = next_generator(), 0
    for modes in (*([mode] for mode in MODES), *[MODES] * 4):
        sizes = {"count": rng.integers(1, 36), "most_leaves": rng.choice([3, 30, 300])}
        trees = forest(rng, voter(rng, [0]), modes=modes, dtype=dtype, **sizes)
        session = check(regressor(trees, dtype=dtype), *batches(rng, dtype), exact=True)
        assert "masks or walks" in strategies(session)
        compiles += session.report().compiles
    assert compiles <= 2  # another if a row passes few of the tested columns


@pytest.mark.parametrize("target", ["x86-64-v2", "haswell"])
@pytest.mark.skipif("avx2" not in cpu.host().features, reason="needs AVX2")
def test_narrower_vectors_give_the_same_bits(target):
    rng = next_generator()
    for modes in (["LEQ"], MODES):
        trees = forest(rng, voter(rng, [0]), modes=modes)
        check(regressor(trees), *batches(rng), exact=True, target=target)


@pytest.mark.parametrize("modes", [["LEQ"], ["LT", "GT", "EQ"]])
def test_a_few_rows_go_through_many_small_trees_side_by_side(modes):
    rng = next_generator()
    trees = forest(rng, voter(rng, [0]), count=75, modes=modes) * 2
    packed = packing.pack(read_by_ids_of(trees), "SUM").array
    assert packed[Header.FEWEST_STEPS] < packed[Header.STEPS]
    for target in ("", "haswell", "x86-64-v2") if "avx2" in cpu.host().features else ("",):
        check(regressor(trees), *batches(rng, counts=(1, 2, 3)), exact=True, target=target)


def test_a_column_may_have_many_thresholds():
    rng = next_generator()
    limits, vote = rng.standard_normal(900).astype("float32"), voter(rng, [0])
    trees = [Node("LEQ", 2, (t,), False, (Node(votes=vote()), Node(votes=vote()))) for t in limits]
    check(regressor(trees), {"x0": np.tile(limits[:, None], COLUMNS)}, exact=True)


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_that_share_the_trees_of_a_few_rows_give_the_same_bits(threads):
    rng = next_generator()
    trees = forest(rng, voter(rng, [0]), count=50) * 40
    trees.append(grow(rng, 300, voter(rng, [0])))  # too large for masks
    feeds = batches(rng, counts=(1, 2, 4, 0, 5, 1100))
    check(regressor(trees), *feeds, exact=True, threads=threads)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_aggregates_of_many_targets_where_some_get_no_vote(aggregate):
    rng = next_generator()
    mixed = forest(rng, voter(rng, range(5), chance=0.3))
    apart = [tree for n in (3, 0, 3, 1) for tree in forest(rng, voter(rng, [n], chance=0.8), 2)]
    for trees in (mixed, apart) if aggregate in ("SUM", "MIN") else (mixed,):
        model = regressor(trees, 5, aggregate_function=aggregate, base_values=[0.5, 1, 2, 3, 4.0])
        check(model, *batches(rng), exact=True)


@pytest.mark.parametrize("transform", TRANSFORMS[1:])
@pytest.mark.parametrize("targets", [1, 5])
def test_post_transforms(transform, targets):
    rng = next_generator()
    trees = forest(rng, voter(rng, range(targets), 0.01, 0.1, 1 if targets == 1 else 0.3), 4)
    check(regressor(trees, targets, post_transform=transform), *batches(rng, counts=[70]))


@pytest.mark.parametrize(("dtype", "targets"), [("float32", 1), ("float64", 3)])
def test_the_spelling_of_opset_5(dtype, targets):
    rng = next_generator()

    def vote():
        return voter(rng, [rng.integers(targets)])()

    for _ in range(5):
        trees = [grow(rng, rng.integers(3, 12), vote, dtype=dtype) for _ in range(9)]
        attributes = by_positions(trees, dtype)
        model = ml_model("TreeEnsemble", example(dtype), version=5, n_targets=targets, **attributes)
        check(model, *batches(rng, dtype), exact=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int32"])
def test_a_class_without_a_vote_wins_only_with_a_base_value(dtype):
    rng = next_generator()

    def vote():
        return voter(rng, rng.choice(5, 2, replace=False), -1, 0)()

    for base in ({}, {"base_values": [0.1, -0.1, 0.2, 0, 0.3]})[: 1 + (dtype == "float32")]:
        model = classifier(forest(rng, vote, 3), [9, -4, 7, 100, 2], dtype, **base)
        check(model, *batches(rng, dtype), exact=True)


@pytest.mark.parametrize(
    ("voted", "low", "base", "transform"),
    [
        ([0], 0, [], "NONE"),
        ([0], 0, [0.1], "LOGISTIC"),
        ([0], -0.2, [], "SOFTMAX"),
        ([0], -0.2, [0.1], "LOGISTIC"),
        ([0], -0.2, [0.1, 0.3], "NONE"),
        ([1], 0, [0.1], "SOFTMAX"),
        ([1], -0.2, [0.1, 0.3], "LOGISTIC"),
        ([0, 1], -0.2, [], "NONE"),
        ([0, 1], -0.2, [0.1, 0.3], "SOFTMAX"),
    ],
)
def test_two_classes_follow_orts_rules(voted, low, base, transform):
    rng = next_generator()
    trees = forest(rng, voter(rng, voted, low, 0.25, 0.7 if len(voted) == 2 else 1), 4)
    attributes = {"post_transform": transform} | ({"base_values": base} if base else {})
    check(classifier(trees, [5, 7], **attributes), *batches(rng, counts=[200]))


@pytest.mark.parametrize("labels", [["no", "yes"], ["", "bé", "a long label " * 9, "d", "e"]])
def test_labels_may_be_strings(labels):
    rng = next_generator()
    trees = forest(rng, voter(rng, range(len(labels) if len(labels) > 2 else 1)))
    check(classifier(trees, labels), *batches(rng, counts=(1, 0, 300)), exact=True)


def small_tree(**changes):
    leaves = Node(votes={0: 1.0}), Node(votes={0: 2.0})
    root = Node("LEQ", 1, children=(Node("LT", 4, children=leaves), Node(votes={0: 3.0})))
    return regressor([root], **changes)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"nodes_truenodeids": [1, 0, 0, 0, 0]}, "cycle"),
        ({"nodes_falsenodeids": [0, 3, 0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [1, 9, 0, 0, 0]}, "tree 0 lacks node 9, which is a child"),
        ({"nodes_falsenodeids": [-1, 3, 0, 0, 0]}, "tree 0 lacks node -1"),
        ({"nodes_nodeids": [0, 1, 2, 2, 4]}, "tree 0 has node 2 twice"),
        ({"nodes_featureids": [1, 6, 0, 0, 0]}, "column 6, and the input has only 6"),
        ({"nodes_featureids": [-1, 4, 0, 0, 0]}, "column -1, which is out of range"),
        ({"nodes_featureids": [1, 4]}, "nodes_featureids has 2 values, not 5"),
        ({"nodes_modes": ["BRANCH_NEAR"] * 5}, "unknown mode"),
        ({"target_ids": [0, 1, 0]}, "target 1, which is out of range"),
        ({"target_nodeids": [2, 3, 8]}, "lacks node 8, which is a leaf with a vote"),
    ],
)
def test_malformed_trees_are_an_error_that_names_the_node(changes, complaint):
    with pytest.raises(Exception, match=f"node 'treeensembleregressor': .*{complaint}"):
        tvm_session(small_tree(**changes), fallback=True)


def test_rows_that_are_too_short_fail_the_run_and_no_other():
    model = small_tree()
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "columns"
    session = tvm_session(model)
    with pytest.raises(Exception, match="need rows of 5 columns"):
        session.run(None, {"x0": np.zeros((2, 4), "float32")})
    assert session.run(None, {"x0": -np.ones((2, 9), "float32")})[0].tolist() == [[1], [1]]


def test_trees_that_are_excluded_run_on_ort():
    session = tvm_session(small_tree(), fallback=True, exclude_ops="TreeEnsembleRegressor")
    assert [node.provider for node in session.report().nodes] == ["cpu"]
    assert session.run(None, {"x0": example()})[0].tolist() == [[2]]


def test_the_trees_before_a_zip_map_of_strings_run_on_tvm():
    rng, labels = next_generator(), ["no", "yes"]
    model = classifier(forest(rng, voter(rng, [0])), labels)
    attributes = {"domain": "ai.onnx.ml", "classlabels_strings": labels}
    model.graph.node.append(helper.make_node("ZipMap", ["y1"], ["maps"], **attributes))
    model.graph.node.append(helper.make_node("Concat", ["y0", "y0"], ["twice"], axis=0))
    model.graph.output[0].name, model.graph.output[1].name = "twice", "maps"
    session, (feeds,) = tvm_session(model, fallback=True), batches(rng, counts=[9])
    (twice, maps), expected = session.run(None, feeds), cpu_session(model).run(None, feeds)
    assert (twice.tolist(), maps) == (expected[0].tolist(), expected[1])
    assert_on_tvm(session, but=["ZipMap", "Concat"])


@pytest.mark.parametrize("trusts", [True, False])
def test_a_context_model_holds_the_trees_and_their_labels(tmp_path, trusts):
    rng = next_generator()
    model = classifier(forest(rng, voter(rng, [0])), ["no", "yes"])
    path = export(model, tmp_path / "trees_ctx.onnx")
    session = load(path, model, *batches(rng), trust_context=trusts)
    assert used_stored_code(session) == trusts


def test_trees_of_which_a_row_passes_few_columns_are_left_to_ort():
    def full(depth, number=1):
        children = (full(depth - 1, 2 * number + side) for side in (0, 1))
        return Node("LEQ", number, children=tuple(children)) if depth else Node(votes={0: 1.0})

    x = np.zeros((1, 256), "float32")
    model = ml_model("TreeEnsembleRegressor", x, n_targets=1, **by_ids([full(8)]))
    assert "few of the columns" in tvm_session(model, fallback=True).report().fallbacks[0].reason
