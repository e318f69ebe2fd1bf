"""Plants one fault at a time in a copy of the source, and checks that the Hypothesis tests catch it.

Run with `make faults`, or for the files whose paths hold a word with `make faults ARGS=backends/cpu`. It is
too slow for CI, where `test_project.py` only checks that each still applies.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from sparsetensor.backends.cpu.features import PATH, VectorPath
from tests.processes import ROOT
from tests.selfcheck.faults import NUMBA_FAULTS

KERNELS, CHAINS = "backends/test_kernels.py", "tensor/rules/test_op_chains.py"
TRAINING, SEQUENCES = "model/test_training.py", "model/test_state_machine.py"
PRODUCTS, SHORTCUTS = "backends/test_products.py", "tensor/ops/test_shortcuts.py"
SELECTION, PATTERN = "distributed/test_selection.py", "tensor/test_pattern.py"
FEW_TOKENS, TILED = f"{PRODUCTS}::test_products_of_a_few_tokens", f"{PRODUCTS}::test_tiled_products"
LARGE = f"{PRODUCTS}::test_large_products_give_the_same_bits_on_any_number_of_threads"
FUSED = "backends/test_fused_products.py"
SLABS = f"{PRODUCTS}::test_a_tall_matrix_carries_its_sums_from_slab_to_slab"
LOOKUPS = f"{PRODUCTS}::test_look_up_and_sum_rows"

# The file, its text, the faulty text, and the tests that must notice.
FAULTS = [
    ("triton_kernels/scatter.py", "while first < last:", "if first < last:", KERNELS),
    (
        "triton_kernels/scatter.py",
        "(where >= 0) & (where < length)",
        "(where >= 0) & (where <= length)",
        KERNELS,
    ),
    ("triton_kernels/gather.py", "mask=slots <= nnz", "mask=slots < nnz", KERNELS),
    ("triton_kernels/threshold_select.py", "(slots < room)", "(slots <= room)", SELECTION),
    ("triton_kernels/threshold_select.py", "    total = tl.where(finite, total, old)\n", "", SELECTION),
    ("triton_kernels/threshold_select.py", "tl.cumsum(marked) - marked", "tl.cumsum(marked) - 1", SELECTION),
    ("triton_kernels/threshold_select.py", "mask=row > 0", "mask=row < 0", SELECTION),
    ("backends/cpu/threshold_select.py", ">= cutoff) << offset", ">= cutoff)", SELECTION),
    ("backends/cpu/threshold_select.py", "total if is_finite else old", "total", SELECTION),
    ("triton_kernels/nonzeros.py", "flags << bit", "flags << (7 - bit)", KERNELS),
    ("triton_kernels/bitmask.py", "(tl.cumsum(counts) - counts)", "tl.cumsum(counts)", KERNELS),
    ("triton_kernels/bitmask.py", "(where >= 0) & (where < length)", "where < length", KERNELS),
    ("triton_kernels/bitmask.py", "mask=block == 0", "mask=block == 1", KERNELS),
    ("triton_kernels/tiles.py", "load_each(odd_ptr - 1,", "load_each(odd_ptr,", FUSED),
    ("triton_kernels/tiles.py", "left + shift > 32", "left + shift > 33", FUSED),
    ("triton_kernels/tiles.py", "tl.where(left < 32,", "tl.where(left < 0,", FUSED),
    ("triton_kernels/tiles.py", "numbers < (within >> 5)", "numbers <= (within >> 5)", FUSED),
    ("triton_kernels/products.py", "words = tl.where(row[:, None] < rows, words, 0)", "words >>= 1", FUSED),
    ("triton_kernels/products.py", "while done < rounds:", "while done < rounds - 1:", FUSED),
    ("triton_kernels/products.py", "(part < parts)", "(part < parts - 1)", FUSED),
    (
        "triton_kernels/index_bitmask.py",
        "tl.arange(0, BLOCK // 32), 0)",
        "tl.arange(0, BLOCK // 32), 1)",
        FUSED,
    ),
    ("backends/cpu/nonzeros.py", "bitmask.zero_()", "bitmask", KERNELS),
    ("backends/cpu/scatter.py", "values[mask.nnz] if arguments.has_background else ", "", KERNELS),
    ("backends/cpu/gather.py", "values[mask.nnz] = 0", "pass", KERNELS),
    ("backends/cpu/spans.py", "min(high - position, mask.nnz - slot)", "high - position", KERNELS),
    ("backends/cpu/spans.py", "min(high - position, end - slot)", "high - position", KERNELS),
    ("backends/cpu/spans.py", "(64 - (position & 63))", "(63 - (position & 63))", KERNELS),
    ("backends/cpu/bitmasks.py", "kept.index(entry) if", "kept.index(entry) // 2 if", KERNELS),
    ("backends/cpu/floats.py", "builder.add(odd, words(0x7FFF))", "words(0x8000)", KERNELS),
    ("backends/cpu/floats.py", "builder.select(is_nan, words(0x7FC0), nearest)", "nearest", KERNELS),
    ("backends/cpu/bitmasks.py", "builder.add(base, vector(count))", "base", TILED),
    ("backends/cpu/lists.py", "0, 0, NO_SLOT", "0, 1, NO_SLOT", TILED),
    ("backends/cpu/lists.py", "if lists.slots[entry] != NO_SLOT:", "if True:", TILED),
    ("backends/cpu/lists.py", "cursors[line] += kept", "pass", LARGE),
    ("backends/cpu/lists.py", "cursors[top + row], seen = slot, ", "seen = ", LARGE),
    ("backends/cpu/list_products.py", "return add(total, other)", "return total", TILED),
    ("backends/cpu/list_products.py", "lists, entry + 2)", "lists, entry)", TILED),
    ("backends/cpu/tiled_kernels.py", "lists.sums[entry] = 0", "lists.sums[entry] = 1", TILED),
    ("backends/cpu/tiles.py", "if reading and present < size:", "if False:", TILED),
    ("backends/cpu/tiles.py", "inside, size, outside, stride)", "inside, size, outside, size)", TILED),
    ("backends/cpu/tiles.py", "arguments.first + first,", "first,", SLABS),
    ("backends/cpu/tiled_kernels.py", "if not call.continues:", "if True:", SLABS),
    ("backends/cpu/tiled_kernels.py", "(tile * lines + first)", "first", SLABS),
    ("backends/cpu/lists.py", "= slot + entry\n", "= slot\n", TILED),
    ("backends/cpu/launch.py", "range(begin, end)", "range(begin, min(end, 1))", LARGE),
    ("backends/cpu/few_token_kernels.py", "low & 7 == 0 and ", "", FEW_TOKENS),
    ("backends/cpu/few_token_kernels.py", "|= 1 << column", "= 1 << column", FEW_TOKENS),
    ("backends/cpu/token_groups.py", "[INT64(token)])) for", "[INT64(0)])) for", FEW_TOKENS),
    ("backends/cpu/rows.py", "if not arguments.writing:", "if True:", LOOKUPS),
    (
        "backends/cpu/few_token_kernels.py",
        "word, low + shape.columns)",
        "word, low + shape.columns + 1)",
        f"{PRODUCTS}::test_a_nan_weight_reaches_only_its_own_output",
    ),
    ("backends/cpu/few_token_kernels.py", "sums[member] + added", "sums[member]", FEW_TOKENS),
    ("backends/cpu/few_token_kernels.py", "range(1, shape.panels)", "range(2, shape.panels)", FEW_TOKENS),
    ("backends/cpu/token_groups.py", "for row, scale in rows:", "for row, scale in rows[:2]:", FEW_TOKENS),
    ("backends/cpu/rows.py", "elif row != arguments.padding_id:", "else:", LOOKUPS),
    ("backends/positions.py", "((1 << within) - 1)", "((2 << within) - 1)", PATTERN),
    ("tensor/pattern.py", "(~marks & (marks + 1)).bit_length() - 1", "marks.bit_length()", PATTERN),
    ("backends/torch_backend.py", "[first // BLOCK] - 1)", "[0] - 1)", KERNELS),
    ("tensor/ops/operands.py", "start, columns, rows, not ", "0, rows, columns, ", SHORTCUTS),
    ("tensor/ops/autograd_nodes.py", "grad.sum(others) if", "grad.mean(others) if", TRAINING),
    ("backends/torch_backend.py", "out.copy_(values[-1])", "out.zero_()", KERNELS),
    ("tensor/rules/pointwise.py", " or operand._order != first._order", "", CHAINS),
    ("tensor/rules/pointwise.py", "storage.background.zero_()", "pass", CHAINS),
    ("tensor/rules/pointwise.py", "added.mask_locked and ", "", CHAINS),
    ("tensor/rules/foreach.py", "torch._foreach_zero_([", "list([", CHAINS),
    ("tensor/rules/foreach.py", "copies.write_back()", "pass", CHAINS),
    ("tensor/rules/reductions.py", "storage.background * scale", "storage.background", CHAINS),
    ("tensor/rules/views.py", "    update_order(tensor)\n", "", CHAINS),
    (
        "tensor/rules/copies.py",
        "rearrange(source, target.stride())",
        "source._packed",
        CHAINS,
    ),
    ("tensor/storage.py", "return torch.equal(", "return True or torch.equal(", CHAINS),
    ("tensor/parameter.py", "= grad.to_dense()\n", "= grad.to_dense()\n    grad = grad * 1.001\n", TRAINING),
    ("tensor/guards/swaps.py", "successor.grad = grad", "pass", SEQUENCES),
    ("tensor/guards/optimizer_steps.py", "_match_memory_formats(optimizer)", "pass", SEQUENCES),
]
# A fault in code that this CPU does not run would go unnoticed.
if PATH is VectorPath.AVX2:
    FAULTS += [
        ("backends/cpu/bitmasks.py", "(row & 15, row >> 4)", "(row & 15, row >> 5)", FEW_TOKENS),
        ("backends/cpu/list_products.py", "lists.weights[entry + 1], b)", "lists.weights[entry], b)", TILED),
    ]


def run_tests(folder, *tests):
    options = ["-qx", "-m", "hypothesis", "--hypothesis-profile=first-failure"]
    command = [sys.executable, "-m", "pytest", *options, *(f"tests/{name}" for name in tests)]
    return subprocess.run(command, cwd=folder, capture_output=True).returncode


def caught(folder, path, text, fault, tests):
    file = folder / "sparsetensor" / path
    source = file.read_text()
    file.write_text(source.replace(text, fault, 1))
    status = run_tests(folder, tests)
    file.write_text(source)
    return status == 1 or status < 0  # A failed test or a crash, not a broken run.


def caught_by_the_check(folder, number):
    """Plant one of the faults that `sparsetensor check` must notice."""
    fault = NUMBA_FAULTS[number]
    file = folder / "sparsetensor" / fault.path
    source = file.read_text()
    file.write_text(source.replace(fault.text, fault.faulty, 1))
    done = subprocess.run([sys.executable, "-m", "tests.selfcheck.faults", str(number)], cwd=folder)
    file.write_text(source)
    return done.returncode == 0


def main(word=""):
    faults = [fault for fault in FAULTS if word in fault[0]]
    for_the_check = {number: fault for number, fault in enumerate(NUMBA_FAULTS) if word in fault.path}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "source")
        shutil.copytree(ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        if run_tests(folder, *sorted({tests for *_, tests in faults})) != 0:
            return "the tests fail even without a fault"
        missed = 0
        for path, text, fault, tests in faults:
            noticed = caught(folder, path, text, fault, tests)
            missed += not noticed
            print(f"{'caught' if noticed else 'MISSED'}  {path}: {text.strip()}", flush=True)
        for number, fault in for_the_check.items():
            noticed = caught_by_the_check(folder, number)
            missed += not noticed
            print(
                f"{'caught' if noticed else 'MISSED'}  {fault.path}: {fault.kernel}, by the check", flush=True
            )
    planted = len(faults) + len(for_the_check)
    print(f"{planted - missed} of {planted} faults caught")
    return missed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
