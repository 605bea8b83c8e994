"""A fixed sample of ONNX's node tests. `python -m benchmarks conformance` runs them all."""

import pytest

from benchmarks import conformance, harness
from benchmarks.harness import Status, Way
from tvm_ep.measure.worker import Worker

ON_TVM = """
    add_bcast argmax_keepdims_random averagepool_2d_pads cast_FLOAT_to_FLOAT16 clip
    concat_3d_axis_negative_2 conv_with_strides_padding convtranspose_pads cumsum_2d_axis_1
    dynamicquantizelinear einsum_batch_matmul erf expand_dim_changed gather_negative_indices
    globalaveragepool gru_with_initial_bias layer_normalization_3d_axis1_epsilon
    lstm_with_peepholes matmul_4d matmulinteger maxpool_2d_ceil reduce_mean_keepdims_random
    reflect_pad resize_upsample_scales_linear slice_neg_steps softmax_axis_1 top_k
    transpose_all_permutations_3 where_example
"""
WITH_FALLBACK = "nonzero_example sequence_insert_at_back string_concat loop11"


@pytest.fixture(scope="module")
def run():
    cases = {case.name.removeprefix("test_"): case for case in conformance.node_cases()}
    with Worker() as worker:

        def run(name, way):
            case = cases[name] if way.fallback else conformance.with_constant_structure(cases[name])
            if harness.run_case(worker, case, harness.ON_CPU).failed:
                pytest.skip("this version of ORT does not pass it")
            return harness.run_case(worker, case, way)

        yield run


@pytest.mark.parametrize("name", ON_TVM.split())
def test_a_node_test_passes_with_no_fallback(run, name):
    outcome = run(name, Way({}, fallback=False))
    assert outcome.status is Status.PASSED, outcome.details


@pytest.mark.parametrize("name", WITH_FALLBACK.split())
def test_a_node_test_that_we_cannot_take_whole_still_passes(run, name):
    outcome = run(name, Way({}))
    assert outcome.status is Status.PASSED, outcome.details
