"""A training step of a sparse LoRA adapter, over that of plain LoRA on the same packed bfloat16 model."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from sparsetensor.integrations.peft import keep_sparse

from ..language_models import heading, llama
from ..run import Run, command_line
from ..table import Row, Table, ratio
from ..timing import DEVICE, Timed, compare
from ..workloads import SEQUENCES

SHAPES: dict[str, dict[str, int]] = {
    "Llama-150M's": {"num_hidden_layers": 2},
    "SmolLM2's": {
        "num_hidden_layers": 8,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
}
SPARSITIES, DROPOUTS, RANK = (0.5, 0.7, 0.9), (0.0, 0.05), 16


def _step(base: nn.Module, config: LoraConfig) -> Timed:
    model = get_peft_model(copy.deepcopy(base), config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4, fused=True)
    text = torch.randint(512, (SEQUENCES, 120), device=DEVICE)

    def step() -> None:
        optimizer.zero_grad()
        model(text, labels=text, use_cache=False).loss.backward()
        optimizer.step()

    return step


def _row(name: str, dropout: float) -> Row:
    row: Row = {"Step time relative to plain LoRA": f"{name} blocks, `lora_dropout={dropout:g}`"}
    for sparsity in SPARSITIES:
        base = llama(sparsity, **SHAPES[name])
        config = LoraConfig(r=RANK, target_modules="all-linear", lora_dropout=dropout)
        timings = compare(
            {"sparse": _step(base, keep_sparse(config)), "plain": _step(base, config)}, rounds=5
        )
        row[heading(sparsity)] = ratio(timings["sparse"].over(timings["plain"]))
    return row


def main() -> None:
    parser = command_line("benchmarks.round_trip.lora", __doc__)
    run = Run("round_trip_lora", parser, parser.parse_args())
    rows = [_row(name, dropout) for dropout in DROPOUTS for name in SHAPES]
    run.add("round_trip.lora", [Table("steps", f"LoRA of rank {RANK} on every linear layer", rows)])


if __name__ == "__main__":
    main()
