import pytest

from tests.compiler import operator_table


@pytest.mark.skipif(
    operator_table.newest_opset() < operator_table.LISTED_OPSET, reason="this ORT is older"
)
def test_the_manual_lists_the_operators_as_they_are():
    """If this fails, run `python -m tests.compiler.operator_table`."""
    assert operator_table.PAGE.read_text() == operator_table.current_page()
