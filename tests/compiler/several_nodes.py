"""Many small cases in one model, since a compile costs more than a run."""

from tests.support import parse


def each(signature, nodes, **weights):
    """A model in which each of the nodes gives an output."""
    lines = " ".join(f"y{number} = {node}" for number, node in enumerate(nodes))
    outputs = ", ".join(f"y{number}" for number in range(len(nodes)))
    return parse(f"g ({signature}) => ({outputs}) {{ {lines} }}", **weights)
