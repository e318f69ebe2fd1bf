"""A short, seeded run of the fuzzer. `make fuzz` makes a long one."""

from tests.files import fuzz
from tests.processes import run_ranks


def try_mutated_files(rank):
    counts = fuzz.main(["--seed", "0", "--cases", "600"])
    assert not counts["faults"]
    assert counts["refused"] > 500 and counts["read as the reference does"] > 200
    assert counts["deltas refused"] > 100


def test_a_mutated_file_is_refused_or_read_right():
    run_ranks(try_mutated_files, world=1)  # In a process of its own, since the fuzzer caps its memory.
