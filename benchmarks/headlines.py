"""The few recorded figures that the README repeats."""

from .results import Results
from .table import StoredRow, markdown, text

_COLUMNS = ["50%", "80%", "90%", "90%, embedding too"]


def _rows(machine: Results, section: str, table: str) -> dict[str, StoredRow]:
    """Return a table's rows by their first cells."""
    rows = machine["sections"][section]["tables"][table]["rows"]
    return {text(next(iter(row.values()))): row for row in rows}


def headlines(machines: dict[str, Results]) -> str:
    """Return the README's table of published models' steps, and its sentences on other results."""
    epyc, xeon = machines["epyc-zen5"], machines["xeon-ice-lake"]
    speeds, state = (_rows(epyc, "real.training", table) for table in ("speeds", "state"))
    steps = [
        {"Speed relative to dense": name, **{column: row[column] for column in _COLUMNS}}
        for name, row in speeds.items()
    ]
    small = state["SmolLM2-135M"]
    encoder = _rows(epyc, "real.encoders", "speeds")["BERT-base"]
    generating = _rows(epyc, "real.generation", "speeds")["SmolLM2-135M, bfloat16"]
    dense, sparse = (_rows(xeon, "links", "steps")[name] for name in ("dense DDP", "ours, 90%"))
    scratch = _rows(epyc, "pretraining.smaller_dense.bible", "models")
    full, at_80, narrow = (
        next(text(row["Validation loss"]).split()[0] for name, row in scratch.items() if words in name)
        for words in ("width 128", "`Gradual` at 80%", "state at 80%")
    )
    pruned = _rows(machines["epyc-avx2"], "command.smollm2-no-text", "defaults")["SmolLM2-135M-Instruct"]
    return (
        "This is a float32 training step with AdamW, on two cores of an AMD Zen 5 EPYC CPU. The matrices of "
        "the blocks are pruned to each sparsity. Beyond 50%, a model is useful only after training.\n\n"
        f"{markdown(steps)}\n"
        f"- **Memory.** SmolLM2-135M's weights, gradients and optimizer state take {text(small['Dense'])} MB "
        f"dense, {text(small['90%'])} MB at 90%, and {text(small['90%, embedding too'])} MB if its embedding "
        "is pruned too.\n"
        f"- **Inference.** At 90%, BERT-base classifies a batch {text(encoder['90%'])} times as fast. "
        f"SmolLM2-135M generates {text(generating['90%'])} times as fast in bfloat16. "
        "On an EPYC with only AVX2, BERT-base gains more, and SmolLM2-135M gains almost nothing.\n"
        "- **Traffic.** At 90%, two DDP ranks of a 29M-parameter GPT exchange "
        f"{text(sparse['MB per step'])} MB per step in place of {text(dense['MB per step'])} MB. "
        "On an Intel Xeon CPU, with the link limited to 1 Gbit/s, "
        f"a step is {text(sparse['Speed-up at 1 Gbit/s'])} times as fast.\n"
        f"- **Training from scratch.** A tiny Llama ends at a validation loss of {full} dense, and {at_80} "
        f"when it is pruned to 80% during the run. A narrower dense model of equal state ends at {narrow}, "
        "but trains faster.\n"
        "- **Pruning without training.** At 50%, and without any text of yours, SmolLM2-135M's perplexity "
        f"on WikiText is {text(pruned['WikiText'])} times the dense model's.\n"
    )
