"""What a session must do with bad input."""

import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tests.support import assert_close, check, cpu_session


def assert_refused(model, good, changes, message, **options):
    """With `changes` to the good feeds, a run raises with that message. The next run works."""
    session = check(model, good, **options)
    with pytest.raises(InvalidArgument, match=message):
        session.run(None, good | changes)
    for got, want in zip(session.run(None, good), cpu_session(model).run(None, good), strict=True):
        assert_close(got, want)
    return session
