"""Settings for every test: no telemetry, a cache of their own, and repeatable examples."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is imported

import hypothesis
import pytest

pytest.register_assert_rewrite("tests.support", "tests.numerics")

# Each example compiles a model, so the default run tries few. For a long hunt:
#   pytest --hypothesis-profile=long tests/...
_COMMON = {"deadline": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("seeded", max_examples=10, derandomize=True, **_COMMON)
hypothesis.settings.register_profile(
    "long", max_examples=500, derandomize=False, print_blob=True, **_COMMON
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for system, platform in (("Linux", "linux"), ("Windows", "win32")):
        if item.get_closest_marker(system.lower()) and sys.platform != platform:
            pytest.skip(f"it tests what only {system} has")


@pytest.fixture(scope="session", autouse=True)
def shared_cache_dir(tmp_path_factory):
    """One cache for the whole run, so that the user's own is neither read nor written."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVM_EP_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture
def empty_cache_dir(tmp_path, monkeypatch):
    """For a test that counts compiles or looks inside the cache."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("TVM_EP_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(params=["graph", "vm"])
def executor(request):
    """Runs the test once with each runner."""
    return request.param
