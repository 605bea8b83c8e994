"""A first compile works in a process with no home folder, and no fork can catch it importing."""

import pytest

from tests.provider.models import run_python

SCRIPT = """
import os, pwd, sys
for name in ("HOME", "XDG_CACHE_HOME"):
    os.environ.pop(name, None)
pwd.getpwuid = {}.__getitem__

import tvm_ep
from tests.provider.models import broadcast
from tests.support import assert_on_tvm, random
from tvm_ep.runtime.host import lock

model, runs = broadcast(), [{"x": random(4, 8), "z": random(other, 8)} for other in (4, 1)]
exposed = []
sys.addaudithook(
    lambda event, given: event == "import" and not lock._gate.inside and exposed.append(given[0])
)
session = tvm_ep.InferenceSession(model.SerializeToString())
for feeds in runs:
    session.run(None, feeds)
assert_on_tvm(session)
print(session.report().compiles, "XDG_CACHE_HOME" in os.environ, *exposed)
"""


@pytest.mark.linux
def test_a_first_compile_needs_no_home_and_holds_forks_off_while_it_imports(empty_cache_dir):
    assert run_python(SCRIPT).split() == ["2", "False"]
