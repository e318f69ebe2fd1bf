"""What other libraries do to a packed parameter: each row works, or is refused and names its way out."""

import os

import pytest

from tests.reference import twins

from . import ranks, table
from .row import Verdict, network

ROWS = table.all_rows()


@pytest.fixture(scope="module", autouse=True)
def shared_ranks():
    yield
    ranks.stop()


@pytest.mark.filterwarnings("ignore:.*weight_norm", "ignore:.*fork", "ignore:.*torch.jit")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.library}: {row.action}")
def test_a_row_has_its_verdict(row):
    if row.slow and "ALL_COMPATIBILITY_ROWS" not in os.environ:
        pytest.skip("`make check NAME=compatibility` runs this row")
    if row.needs:
        pytest.importorskip(row.needs, reason="`make check NAME=compatibility` runs this row")
    # The check is left out, since ranks get the row by pickle.
    row.check(*twins(network()), row._replace(check=None))


def test_each_warning_and_refusal_names_a_way_out():
    assert all(bool(row.way_out) == (row.verdict in (Verdict.WARNS, Verdict.REFUSED)) for row in ROWS)


def test_the_manual_shows_these_rows():
    page = table.PAGE.read_text(encoding="utf-8")
    assert table.filled(page) == page, "run python -m tests.compatibility.table"
    assert all(row.action in page for row in ROWS)
