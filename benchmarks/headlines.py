"""The few recorded figures that the README repeats."""

from .results import Results
from .table import StoredCell, StoredRow, markdown, text

# The machines whose figures these are.
SPEED_MACHINE, ACCURACY_MACHINE = "xeon-ice-lake", "epyc-avx2"


def _row(machine: Results, section: str, table: str, name: str) -> StoredRow:
    """Return the row whose first cell is `name`."""
    rows = machine["sections"][section]["tables"][table]["rows"]
    return {text(next(iter(row.values()))): row for row in rows}[name]


def _number(cell: StoredCell) -> float:
    """Return a timing's median, or the first number of a formatted cell."""
    if not isinstance(cell, dict):
        return float(cell)
    return cell["values"][0] if "template" in cell else cell["median"]


def _llama(machine: Results) -> str:
    figures = [
        ("Bytes of the pruned weights", "bytes", "Frozen blocks, with every cache", ""),
        ("Speed of a training step", "speeds", "A training step", "x"),
    ]
    rows: list[StoredRow] = []
    for label, table, name, unit in figures:
        row = _row(machine, "llama", table, name)
        cells = {sparsity: text(row[sparsity]) + unit for sparsity in ("50%", "70%", "90%")}
        rows.append(
            {
                "A wide Llama of 150M random weights in bfloat16, relative to dense, at a sparsity of": label,
                **cells,
            }
        )
    return markdown(rows)


def _gpt(machine: Results) -> str:
    def milliseconds(cell: StoredCell) -> str:
        return text({"median": _number(cell)})

    state, times = (_row(machine, "steps", table, "GPT-29M") for table in ("state", "times"))
    traffic = _row(machine, "traffic", "traffic", "DDP")
    links = [_row(machine, "links", "steps", name)["1 Gbit/s"] for name in ("dense DDP", "ours, 90%")]
    figures = {
        "Bytes of state a parameter": [state["Dense"], state["90%"]],
        "Time a step": [milliseconds(times[column]) for column in ("Dense", "90%")],
        "DDP traffic a step, two ranks": [f"{text(traffic[column])} MB" for column in ("Dense", "Ours")],
        "DDP step on a 1 Gbit/s link": [milliseconds(cell) for cell in links],
    }
    heading = "A 29M-parameter GPT in fp32 with AdamW"
    return markdown(
        [{heading: name, "Dense": dense, "At 90%": ours} for name, (dense, ours) in figures.items()]
    )


def headlines(machines: dict[str, Results]) -> str:
    """Return the README's two tables of speed and memory, and its sentence on accuracy."""
    machine = machines[SPEED_MACHINE]
    gradual, dense = (
        _number(_row(machines[ACCURACY_MACHINE], "masks.images", "accuracy", name)["90% sparse"])
        for name in ("gradual", "dense, unpruned")
    )
    return (
        f"On {machine['hardware']['cores']} cores of the {machine['name']}:\n\n"
        f"{_llama(machine)}\n{_gpt(machine)}\n"
        f"On Fashion-MNIST, gradual pruning to 90% ends at {gradual:.2f}% accuracy, "
        f"and the dense model at {dense:.2f}%.\n"
    )
