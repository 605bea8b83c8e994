import graphlib

from hypothesis import given, settings
from hypothesis import strategies as st

from tvm_ep.build.stages import Vertex, partitions


def vertex(claimed, *producers, after=(), reads_input=None):
    reads_input = not producers if reads_input is None else reads_input
    return Vertex(claimed, frozenset(producers), frozenset(after), reads_input)


def test_a_skip_edge_around_a_cpu_node_splits_the_partition():
    assert partitions([vertex(True), vertex(False, 0), vertex(True, 0, 1)]) == [[0], [2]]


def test_a_cpu_node_on_an_input_or_an_output_splits_nothing():
    graph = [vertex(True), vertex(False), vertex(True, 0, 1), vertex(False, 2)]
    assert partitions(graph) == [[0, 2]]


def test_a_value_that_shapes_a_node_comes_from_an_earlier_partition():
    assert partitions([vertex(True), vertex(True, 0, after=[0])]) == [[0], [1]]


def test_work_on_weights_joins_its_consumer():
    graph = [vertex(True, reads_input=False), vertex(True), vertex(False, 1), vertex(True, 0, 2)]
    assert partitions(graph) == [[1], [0, 3]]


@st.composite
def graphs(draw):
    vertices = []
    for index in range(draw(st.integers(1, 12))):
        earlier = (
            st.frozensets(st.integers(0, index - 1), max_size=3) if index else st.just(frozenset())
        )
        after = draw(earlier) if draw(st.integers(0, 4)) == 0 else frozenset()
        vertices.append(Vertex(draw(st.booleans()), draw(earlier), after, draw(st.booleans())))
    return vertices


@settings(max_examples=300)
@given(graphs())
def test_fusing_the_partitions_leaves_no_cycle(vertices):
    groups = partitions(vertices)
    fused = {index: ("partition", n) for n, group in enumerate(groups) for index in group}
    assert sorted(fused) == [index for index, each in enumerate(vertices) if each.claimed]

    order = graphlib.TopologicalSorter()
    for index, each in enumerate(vertices):
        here = fused.get(index, index)
        assert here not in {fused.get(producer) for producer in each.after}
        order.add(here, *{fused.get(p, p) for p in each.producers | each.after} - {here})
    order.prepare()  # raises on a cycle


def test_dequantising_waits_for_the_partition_of_its_reader():
    vertices = [
        Vertex(True, reads_input=True, joins_readers=True),
        Vertex(True, reads_input=True),
        Vertex(False, frozenset({1})),
        Vertex(True, frozenset({0, 2})),
    ]
    assert partitions(vertices) == [[1], [0, 3]]
