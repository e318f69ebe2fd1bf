"""The few recorded figures that the README repeats."""

from .results import Results
from .table import StoredRow, markdown, text


def _rows(machine: Results, section: str, table: str) -> dict[str, StoredRow]:
    """Return a table's rows by their first cells."""
    rows = machine["sections"][section]["tables"][table]["rows"]
    return {text(next(iter(row.values()))): row for row in rows}


def headlines(machines: dict[str, Results]) -> str:
    """Return the README's table of a real model's steps, and its sentences on traffic and accuracy."""
    epyc, xeon = machines["epyc-avx2"], machines["xeon-ice-lake"]
    steps = _rows(epyc, "smollm2_steps", "steps")
    dense, sparse = (_rows(xeon, "links", "steps")[name] for name in ("dense DDP", "ours, 90%"))
    scratch = _rows(epyc, "masks.text", "perplexity")
    at_80, at_90 = (text(scratch[f"gradual, {sparsity}"]["Over dense"]) for sparsity in ("80%", "90%"))
    pruned = _rows(epyc, "masks.smollm2", "perplexity")["`sparsetensor prune`, 50%"]
    return (
        f"A float32 training step with AdamW, on two cores of an {epyc['name']}, at each sparsity:\n\n"
        f"{markdown([steps['Training state (MB)'], steps['Speed relative to dense']])}\n"
        f"- **Traffic.** At 90%, two DDP ranks of a 29M-parameter GPT exchange "
        f"{text(sparse['MB a step'])} MB per step in place of {text(dense['MB a step'])} MB. "
        f"On a 1 Gbit/s link between two cores of an {xeon['name']}, "
        f"a step is {text(sparse['Speed-up at 1 Gbit/s'])} times as fast.\n"
        f"- **Training from scratch.** With gradual pruning, a small GPT's perplexity on real text "
        f"changes by {at_80} at 80%, and by {at_90} at 90%.\n"
        f"- **Pruning without training.** At 50%, SmolLM2-135M's perplexity on WikiText is "
        f"{text(pruned['WikiText'])} times the dense model's.\n"
    )
