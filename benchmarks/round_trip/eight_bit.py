"""Full fine-tuning in bfloat16 with 8-bit AdamW under `OnValues`: bytes, and loss beside float32."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from bitsandbytes.optim import AdamW8bit
from matplotlib.figure import Figure
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparsetensor as st
from sparsetensor.integrations.huggingface.calibration.tokens import first_tokens
from sparsetensor.integrations.huggingface.measuring import perplexity

from ..dense_baseline import use_fastest_products
from ..language_models import SMOLLM2, heading, llama
from ..run import Run, command_line
from ..table import Row, Table, formatted, ratio
from ..timing import DEVICE, compare
from ..wikitext import add_text_arguments, read_texts

STEPS, CONTEXT, CALIBRATION_ROWS, TEST_ROWS = 40, 128, 32, 32
RATE = 1e-4


class Recipe(NamedTuple):
    """The dtype of the weights, and what makes their optimizer."""

    dtype: torch.dtype
    optimizer: Callable[..., torch.optim.Optimizer]


class Outcome(NamedTuple):
    """The training loss at each step, and the test perplexity at the end."""

    losses: list[float]
    perplexity: float


RECIPES = {
    "float32, AdamW": Recipe(torch.float32, partial(torch.optim.AdamW, fused=True)),
    "bfloat16, AdamW": Recipe(torch.bfloat16, partial(torch.optim.AdamW, fused=True)),
    "bfloat16, AdamW in `OnValues`": Recipe(
        torch.bfloat16, partial(st.optim.OnValues, optimizer=torch.optim.AdamW, fused=True)
    ),
    "bfloat16, 8-bit AdamW in `OnValues`": Recipe(
        torch.bfloat16, partial(st.optim.OnValues, optimizer=AdamW8bit)
    ),
}


def _train(model: nn.Module, recipe: Recipe, rows: Iterable[torch.Tensor]) -> tuple[list[float], float]:
    """Return the losses, and the bytes per weight of the weights, masks, gradients and state."""
    optimizer, losses = recipe.optimizer(model.to(recipe.dtype).parameters(), lr=RATE), []
    for row in rows:
        optimizer.zero_grad()
        loss = model(input_ids=row, labels=row, use_cache=False).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    held = st.summary(model, optimizer)
    return losses, held.packed_bytes / held.numel


def bytes_table() -> Table:
    table, text = Table("bytes", "Llama-150M"), torch.randint(512, (2, 1, 8), device=DEVICE)
    for name, recipe in RECIPES.items():
        row: Row = {"Total bytes per weight": name}
        for sparsity in (None, 0.5, 0.7, 0.9):
            _, nbytes = _train(llama(sparsity, recipe.dtype), recipe, text)
            row[heading(sparsity)] = formatted("{:.2f}", nbytes)
        table.rows.append(row)
    return table


def step_table() -> Table:
    """Time `OnValues` beside its optimizer alone, which steps plain vectors and rounds to the nearest."""
    table, model = Table("step", "The optimizer's step, for Llama-150M in bfloat16 at 50%"), llama(0.5)
    tokens = torch.randint(512, (1, 8), device=DEVICE)
    model(input_ids=tokens, labels=tokens).loss.backward()

    def flat(tensor: torch.Tensor) -> torch.Tensor:
        return (
            tensor.detach().values()
            if isinstance(tensor, st.SparseTensor)
            else tensor.detach().flatten().clone()
        )

    vectors = [nn.Parameter(flat(parameter)) for parameter in model.parameters()]
    for vector, parameter in zip(vectors, model.parameters()):
        vector.grad = flat(parameter.grad)
    for name, kind, options in [
        ("8-bit AdamW", AdamW8bit, {}),
        ("fused AdamW", torch.optim.AdamW, {"fused": True}),
    ]:
        alone, ours = kind(vectors, **options), st.optim.OnValues(model.parameters(), kind, **options)
        times = compare({"Alone": alone.step, "In `OnValues`": ours.step}, rounds=5)
        table.rows.append(
            {"Optimizer": name, **times, "Ratio": ratio(times["In `OnValues`"].over(times["Alone"]))}
        )
    return table


def fine_tune(training: str, test: str) -> tuple[float, dict[str, Outcome]]:
    """Prune SmolLM2 by Wanda, and return its perplexity, and each recipe's outcome."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    rows, test_rows = (
        torch.tensor(first_tokens(tokenizer, text, count * CONTEXT), device=DEVICE).view(count, CONTEXT)
        for text, count in ((training, 4 * STEPS), (test, TEST_ROWS))
    )
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:STEPS]]
    start = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16).to(DEVICE)
    st.prune(start, 0.5, [rows[:CALIBRATION_ROWS]], method="wanda", tune=0, progress=False)
    outcomes = {}
    for name, recipe in RECIPES.items():
        model = use_fastest_products(copy.deepcopy(start))
        losses, _ = _train(model, recipe, rows.split(1))
        outcomes[name] = Outcome(losses, perplexity(model, test_rows))
        print(f"{name}: {outcomes[name].perplexity:.2f}", flush=True)
    return perplexity(use_fastest_products(start), test_rows), outcomes


def plot(outcomes: dict[str, Outcome]) -> Figure:
    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    for (name, outcome), style in zip(outcomes.items(), ("-", "-", "--", ":")):
        means = torch.tensor(outcome.losses).unfold(0, 10, 1).mean(1)
        axes.plot(range(10, STEPS + 1), means, style, label=name.replace("`", ""), linewidth=2)
    axes.set(
        title="Fine-tuning SmolLM2 at 50%", xlabel="step", ylabel="training loss, mean of the last 10 steps"
    )
    axes.legend()
    return figure


def main() -> None:
    parser = command_line("benchmarks.round_trip.eight_bit", __doc__)
    add_text_arguments(parser)
    args = parser.parse_args()
    texts = read_texts(args)
    run, sizes = Run("round_trip_eight_bit", parser, args), bytes_table()
    before, outcomes = fine_tune(*texts)
    scores = {"before": before} | {name: outcome.perplexity for name, outcome in outcomes.items()}
    rows: list[Row] = [{"Run": name, "Perplexity": formatted("{:.1f}", one)} for name, one in scores.items()]
    table = Table("perplexity", f"Test perplexity after {STEPS} steps", rows)
    run.add("round_trip.eight_bit", [sizes, step_table(), table])
    run.save_plot(plot(outcomes), "round_trip_eight_bit", run.hardware)


if __name__ == "__main__":
    main()
