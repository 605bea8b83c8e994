import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import tvm_ep
from tests.provider.models import (
    UNSUPPORTED,
    both_ways,
    branches,
    dense,
    matrix,
    mixed,
    rows,
    session_options,
)
from tests.support import (
    assert_close,
    assert_on_tvm,
    check,
    cpu_session,
    parse,
    random,
    tvm_session,
)


def test_an_unsupported_node_with_a_skip_edge_around_it_falls_back(executor):
    session = check(mixed(), rows(3), rows(40), on_cpu=["Binarizer"], executor=executor)
    assert session.report().partitions == 2


def test_our_report_agrees_with_orts_own_record():
    options = session_options({"session.record_ep_graph_assignment_info": 1})
    session = tvm_ep.InferenceSession(branches(UNSUPPORTED).SerializeToString(), options)
    parts = session.get_provider_graph_assignment_info()
    theirs = [node.op_type for part in parts if part.ep_name == "tvm" for node in part.get_nodes()]
    ours = [node.op_type for node in session.report().nodes if node.provider == "tvm"]
    assert sorted(ours) == sorted(theirs) == ["Add", "Mul", "Mul", "Neg"]


def test_a_fallback_is_an_error_when_the_session_forbids_it():
    with pytest.raises(Fail, match="fallback to CPU EP has been explicitly disabled"):
        tvm_session(mixed())


@pytest.mark.parametrize("excluded", ["Relu", "y"])
def test_exclude_ops_takes_a_type_or_a_name(excluded):
    session = check(dense(), rows(), on_cpu=["Relu"], exclude_ops=excluded)
    assert "exclude_ops" in session.report().fallbacks[0].reason


def test_exclude_ops_takes_an_operator_with_its_domain():
    model = parse("g (float[n, 8] x) => (y) { h = com.microsoft.Gelu(x)  y = Tanh(h) }")
    check(model, rows(), on_cpu=["Gelu"], exclude_ops="com.microsoft.Gelu")


def test_a_misspelt_exclusion_is_reported(caplog):
    check(dense(), rows(), exclude_ops="Conv relu MatMulNBits com.microsoft.QMoE LinearRegressor")
    assert [record.getMessage()[:22] for record in caplog.records] == ["exclude_ops has 'relu'"]


def test_a_lone_reshape_between_cpu_nodes_stays_on_the_cpu():
    text = f"""g (float[n, 8] x) => (float[m, 4] y) <int64[2] shape = {{-1, 4}}> {{
        a = {UNSUPPORTED}(x)
        b = Reshape(a, shape)
        y = {UNSUPPORTED}(b)
    }}"""
    report = tvm_session(parse(text), fallback=True).report()
    assert report.partitions == 0
    assert "not worth" in report.nodes[1].reason


def test_a_model_that_only_moves_data_is_claimed():
    check(parse("g (float[n, 8] x) => (float[8, n] y) { y = Transpose(x) }"), rows(), on_cpu=[])


def test_an_if_is_claimed_whole_with_the_weights_of_its_branches(executor):
    session = check(branches(), *both_ways(), on_cpu=[], executor=executor)
    assert session.report().partitions == 1
    assert len(session.report().nodes) == 6


def test_a_nested_if_may_return_its_own_weight():
    text = """g (float[8] x, bool c, bool d) => (float[8] y) {
        y = If(c) <
            then_branch = t () => (float[8] p) { p = If(d) <
                then_branch = tt () => (float[8] k) <float[8] k = {1,2,3,4,5,6,7,8}> {},
                else_branch = te () => (float[8] r) { r = Mul(x, w) }
            >},
            else_branch = e () => (float[8] q) { q = Neg(x) }
        >
    }"""
    flags = [(np.array(c), np.array(d)) for c in (True, False) for d in (True, False)]
    runs = [{"x": random(8), "c": c, "d": d} for c, d in flags]
    assert check(parse(text, w=random(8)), *runs, on_cpu=[]).report().partitions == 1


def test_an_if_that_stays_with_ort_has_its_branches_claimed():
    session = check(branches(UNSUPPORTED), *both_ways(), on_cpu=["If", "Binarizer"])
    assert "Binarizer" in session.report().fallbacks[0].reason


def test_a_loop_body_is_claimed_with_outer_values_and_weights():
    text = """g (float[n, 8] x) => (float[?, 8] y) <int64 trips = {3}> {
        y = Loop(trips, , x) <body = b (int64 i, bool c, float[?, 8] s) => (bool d, float[?, 8] t) {
            d = Identity(c)
            m = Mul(s, w)
            t = Concat<axis=0>(m, x)
        }>
    }"""
    check(parse(text, w=matrix()[0]), rows(), rows(5), on_cpu=["Loop"])


def test_a_local_function_is_claimed_once_ort_has_inlined_it():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "local": 1]>
        g (float[n, 8] x) => (float[n, 8] y) { a = local.twice(x) y = Relu(a) }
        <domain: "local", opset_import: ["": 21]>
        twice (p) => (q) { q = Add(p, p) }
    """)
    assert check(model, rows(), on_cpu=[]).report().partitions == 1


def test_a_declined_function_operator_is_offered_again_in_parts():
    model = parse("g (float[n, 8] x) => (float[n, 8] y) { a = Neg(x) y = HardSwish(a) }")
    session = check(model, rows(), on_cpu=[], exclude_ops="HardSwish")
    assert {node.op_type for node in session.report().nodes} == {"Neg", "HardSigmoid", "Mul"}


def test_an_initializer_that_is_also_an_input_can_be_fed():
    model = parse(
        "g (float[n, 8] x, float[8] w) => (float[n, 8] y) { y = Mul(x, w) }", w=matrix()[0]
    )
    check(model, rows(), rows() | {"w": random(8)}, rows())


def test_a_node_that_nothing_reads_does_no_harm():
    text = f"""g (float[n, 8] x) => (float[n, 8] y) {{
        a = Neg(x)
        y = {UNSUPPORTED}(a)
        unused = Relu(y)
    }}"""
    session, feeds = tvm_session(parse(text), fallback=True), rows()
    assert_close(session.run(None, feeds)[0], np.float32(-feeds["x"] > 0.5))
    assert session.report().nodes[0].provider == "tvm"


def test_strings_and_sequences_beside_our_nodes_are_left_alone():
    text = """g (float[n, 8] x, string[2] s) => (float[m, 8] y, string[4] t)
        <string[2] more = {"c", "d"}> {
        a = Neg(x)
        list = SequenceConstruct(a, x)
        y = ConcatFromSequence<axis=0>(list)
        t = Concat<axis=0>(s, more)
    }"""
    feeds = rows() | {"s": np.array(["a", "b"], object)}
    check(parse(text), feeds, on_cpu=["SequenceConstruct", "ConcatFromSequence", "Concat"])


def test_an_output_that_is_an_input_or_a_weight_is_passed_through():
    text = "g (float[n, 8] x) => (float[n, 8] x, float[8] w, float[n, 8] y) { y = Mul(x, w) }"
    check(parse(text, w=matrix()[0]), rows())


def test_a_provider_that_is_listed_earlier_keeps_its_nodes():
    providers = ["CPUExecutionProvider", "tvm"]
    session = tvm_ep.InferenceSession(dense().SerializeToString(), providers=providers)
    assert all("listed before TVM" in node.reason for node in session.report().nodes)
    feeds = rows()
    assert_close(session.run(None, feeds)[0], cpu_session(dense()).run(None, feeds)[0])
    assert_on_tvm(tvm_ep.InferenceSession(dense().SerializeToString(), providers=providers[::-1]))
