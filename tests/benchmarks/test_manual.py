"""The manual's figures are those of the recorded results, and it has no others."""

import re
from fnmatch import fnmatchcase

import pytest

from benchmarks import manual, results
from benchmarks.results import MACHINES, ROOT
from benchmarks.table import Table, formatted, markdown, ratio
from benchmarks.timing import Timing

PAGES = pytest.mark.parametrize("page", manual.pages(ROOT), ids=lambda page: page.name)
# A cell with a time or a spread in it, and a cell that is a number, with at most a unit or a range after it.
TIMED = re.compile(r"±|\d (ms|µs)\b")
NUMBER = re.compile(r"[*+-]*(\d[\d,]*(\.\d+)?(x|%| s| [MG]B)|\d[\d,]*\.\d+|\d[\d,]{2,})\**( \(.*\))?")


def tables_of_figures(text):
    """Return the heading line of each table of figures that is neither generated nor marked as constants."""
    found = []
    for constants, table in re.findall(
        r"(<!-- constants -->\s*)?((?:^\|.*\n)+)", manual.BLOCK.sub("", text), re.M
    ):
        heading, _, *rows = table.splitlines()
        cells = [cell.strip() for row in rows for cell in row.split("|")]
        if not constants and (
            any(map(TIMED.search, cells)) or len(list(filter(NUMBER.fullmatch, cells))) > 1
        ):
            found.append(heading)
    return found


@PAGES
def test_a_page_shows_what_is_recorded(page):
    text = page.read_text(encoding="utf-8")
    assert manual.filled(text, results.recorded(ROOT)) == text, "run python -m benchmarks.manual"
    assert len(manual.BLOCK.findall(text)) == len(re.findall("^<!-- generated", text, re.M)), (
        "a block has no end"
    )


@PAGES
def test_a_page_has_no_figures_outside_generated_blocks(page):
    text = page.read_text(encoding="utf-8")
    assert not tables_of_figures(text)
    assert not re.findall(r".*(?:±\d|\d ms\b).*", manual.BLOCK.sub("", text))


@pytest.mark.parametrize(
    "cells", ["551 ms | slow", "1.91 | 2.46", "1.5x | 2x", "889 | 1,150", "84% | **0.9**"]
)
def test_a_table_of_figures_is_noticed_unless_it_is_marked(cells):
    table = f"| a | b |\n|---|---|\n| {cells} |\n"
    assert tables_of_figures(f"Text.\n\n{table}") == ["| a | b |"]
    assert not tables_of_figures(f"<!-- constants -->\n\n{table}")
    assert not tables_of_figures(f"<!-- generated: a/b -->\n{table}<!-- end -->\n")


def test_a_figure_that_is_edited_in_a_page_or_in_a_file_is_noticed():
    page, machines = (ROOT / "benchmarks/FIGURES.md").read_text(encoding="utf-8"), results.recorded(ROOT)
    assert manual.filled(page.replace(" ms ±", "1 ms ±", 1), machines) == page
    machines["xeon-ice-lake"]["sections"]["layers"]["tables"]["sizes"]["rows"][0]["Dense"]["median"] *= 2
    assert manual.filled(page, machines) != page


def test_each_table_stands_once_and_each_recorded_section_is_shown():
    blocks = [
        block for page in manual.pages(ROOT) for block in manual.BLOCK.finditer(page.read_text("utf-8"))
    ]
    names = [block["what"].partition(" on ")[0] for block in blocks]
    assert len(names) == len(set(names))
    recorded = {section for machine in results.recorded(ROOT).values() for section in machine["sections"]}
    shown = {name.partition("/")[0] for name in names}
    assert not [section for section in recorded if not any(fnmatchcase(section, name) for name in shown)]
    # Only a CPU with bfloat16 instructions gives that table, and `test_gpu.py` fills the GPU's. Any other
    # empty block has a wrong name.
    empty = {block["what"] for block in blocks if manual.NOT_MEASURED in block[0]}
    assert {name for name in empty if not name.startswith("gpu.")} <= {"steps/autocast"}


@pytest.mark.parametrize("path", sorted((ROOT / MACHINES).iterdir()), ids=lambda path: path.name)
def test_a_machines_file_is_as_a_run_writes_it(path, tmp_path):
    machine = results.read(path)
    assert machine.keys() == results.Results.__required_keys__
    assert machine["hardware"].keys() == results.Hardware.__required_keys__
    for section in machine["sections"].values():
        assert section.keys() == results.Section.__required_keys__
        assert re.fullmatch("[0-9a-f]{7,40}", section["commit"]) and "torch" in section["versions"]
    results.write(tmp_path / path.name, machine)
    assert (tmp_path / path.name).read_bytes() == path.read_bytes()


def test_another_version_of_the_format_is_refused(tmp_path):
    (path := tmp_path / "newer.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="has format version 2, and this code reads 1"):
        results.read(path)


def test_cells_are_printed_by_their_kind():
    full = {"name": "a", "count": 1024, "small": 0.5, "large": 1234.5, "time": Timing([0.09, 0.1, 0.13])}
    rows = [{"name": "b", "ratio": ratio(0.5), "pair": formatted("{} s, {:+.0%}", 2.0, 0.1)}, full]
    assert markdown(Table("name", "title", rows).stored()["rows"]).splitlines() == [
        "| name | count | small | large | time | ratio | pair |",
        "| --- | --- | --- | --- | --- | --- | --- |",
        "| b |  |  |  |  | 0.50 | 2.00 s, +10% |",
        "| a | 1024 | 0.500 | 1,234 | 100 ms ±10% |  |  |",
    ]
