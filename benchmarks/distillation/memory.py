"""The peak memory of `st.distill` at 80%, beside plain fine-tuning of the dense model, at two depths."""

from functools import partial

import torch

import sparsetensor as st

from ..language_models import llama
from ..memory import in_new_process, peak_bytes_so_far
from ..run import Run, command_line
from ..table import Row, Table, formatted
from ..timing import DEVICE

# SmolLM2-135M's blocks and vocabulary. It has 30 blocks.
SHAPE = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
}
BLOCKS, TOKENS, STEPS = (3, 30), 256, 3


def _batches() -> list[dict[str, torch.Tensor]]:
    return [
        {"input_ids": ids} for ids in torch.randint(SHAPE["vocab_size"], (STEPS, 1, TOKENS), device=DEVICE)
    ]


def _model(sparsity: float | None, dtype: torch.dtype, blocks: int) -> torch.nn.Module:
    model = llama(sparsity, dtype, fastest=False, num_hidden_layers=blocks, **SHAPE)
    model.lm_head.weight = model.model.embed_tokens.weight
    return model


def _fine_tune(dtype: torch.dtype, blocks: int) -> None:
    model = _model(None, dtype, blocks)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for batch in _batches():
        model(**batch, labels=batch["input_ids"], use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _distill(dtype: torch.dtype, blocks: int) -> None:
    student, teacher, batches = _model(0.8, dtype, blocks), _model(None, torch.bfloat16, blocks), _batches()
    st.distill(student, teacher, batches, held_out=batches[:1], progress=False)


WORKLOADS = {"dense fine-tuning": _fine_tune, "`st.distill` at 80%": _distill}


def _megabytes(workload: str, dtype: torch.dtype, blocks: int) -> float:
    torch.manual_seed(0)
    before = peak_bytes_so_far()
    WORKLOADS[workload](dtype, blocks)
    return (peak_bytes_so_far() - before) / 1e6


def main() -> None:
    parser = command_line("benchmarks.distillation.memory", __doc__)
    run, rows = Run("distillation_memory", parser, parser.parse_args()), list[Row]()
    for dtype in (torch.float32, torch.bfloat16):
        for workload in WORKLOADS:
            peaks = {f"{n} blocks": in_new_process(partial(_megabytes, workload, dtype, n)) for n in BLOCKS}
            cells = {column: formatted("{:,.0f}", peak) for column, peak in peaks.items()}
            rows.append({"Peak memory (MB)": f"{str(dtype).removeprefix('torch.')}, {workload}", **cells})
    run.add("distillation.memory", [Table("peak", "Peak memory", rows)])


if __name__ == "__main__":
    main()
