"""The stress cases in $TVM_EP_CASES, with both runners on one cache."""

import pytest

from benchmarks import cases, harness
from benchmarks.harness import Status, Way

pytestmark = [
    pytest.mark.models,
    pytest.mark.skipif(not cases.FOLDER.is_dir(), reason="no folder of cases: set TVM_EP_CASES"),
]


def run_all(executor, fallback):
    outcomes = harness.run_cases(cases.load(), Way({"executor": executor}, fallback), executor)
    assert not any(outcome.failed for outcome in outcomes), harness.summarise(executor, outcomes)
    return outcomes


def test_every_case_is_right(executor):
    assert run_all(executor, fallback=True)


def test_most_cases_need_no_fallback(executor):
    outcomes = run_all(executor, fallback=False)
    assert sum(outcome.status is Status.PASSED for outcome in outcomes) >= 0.8 * len(outcomes)
