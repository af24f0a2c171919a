"""Every causal model of transformers gets the gradient of each sample alone, as the manual says."""

import pytest

from models_table import documented_rows, generated_text, row_of, text_of
from zoo import causal_kinds
from zoo_results import NOT_BUILT, SHARES

STALE = "docs/supported-models.md is out of date: run `make models-table`"
ROWS = documented_rows()


@pytest.mark.parametrize("kind", causal_kinds())
def test_a_model_is_exact_and_has_the_documented_result(kind):
    assert row_of(kind) == ROWS.get(kind), STALE


def test_the_page_has_no_other_models_and_the_right_totals():
    assert list(ROWS) == sorted(causal_kinds()), STALE
    assert generated_text() == text_of(list(ROWS.values())), STALE


@pytest.mark.parametrize("column", [1, 2], ids=["loader", "pack_model"])
def test_most_models_share_prefixes(column):
    outcomes = [row[column] for row in ROWS.values() if row[column] != NOT_BUILT]
    assert outcomes.count(SHARES) >= 0.85 * len(outcomes)
