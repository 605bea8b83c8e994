"""The manual lists the operators that the compiler has."""

from tests.compiler.operator_table import PAGE, current_page


def test_the_operator_table_is_current():
    assert PAGE.read_text() == current_page(), "run `python -m tests.compiler.operator_table`"
