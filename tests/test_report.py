import json

from tests.provider.models import dense, mixed, rows
from tests.support import check, tvm_session


def test_it_says_where_each_node_ran_and_why():
    report = check(mixed(), rows(), on_cpu=["Binarizer"]).report()
    placed = [(node.name, node.provider) for node in report.nodes]
    assert placed == [("a", "tvm"), ("b", "cpu"), ("c", "tvm"), ("y", "tvm")]
    assert report.fallbacks == (report.nodes[1],)
    assert report.partitions == 2
    assert "3 of 4 on TVM, in 2 partitions" in str(report)
    assert f"1 Binarizer (b): {report.fallbacks[0].reason}" in str(report)
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()


def test_it_counts_compiles_and_cache_hits(empty_cache_dir):
    cold, warm = (tvm_session(mixed(), fallback=True).report() for _ in range(2))
    assert (cold.compiles, cold.cache_hits) == (1, 0)  # two partitions, one library
    assert (warm.compiles, warm.cache_hits) == (0, 1)
    assert cold.calls == warm.calls and cold.weight_bytes == warm.weight_bytes > 0


def test_a_profile_has_the_latest_runs_figures(executor):
    session = tvm_session(dense(), executor=executor, profile=True)
    assert session.report().calls[0].flops is None
    flops = []
    for count in (10, 20):
        session.run(None, rows(count))
        calls = session.report().calls
        assert all(call.nanoseconds > 0 for call in calls)
        flops.append(sum(call.flops for call in calls))
    assert flops[1] == 2 * flops[0] > 0
