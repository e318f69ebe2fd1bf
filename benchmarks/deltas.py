"""Deltas of SmolLM2-135M's weights: their size beside other encodings, and their time beside a checkpoint."""

import copy
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import safetensors.torch
import torch
import zstandard
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparsetensor as st
from tests.processes import peak_increase

from .language_models import SMOLLM2
from .memory import in_new_process
from .run import Run, command_line
from .table import Row, Table, formatted, ratio
from .timing import Timing

RATES = (1e-6, 3e-6, 1e-5)
WARM_UP_STEPS = 5


def _bits(model: nn.Module) -> list[torch.Tensor]:
    return [weight.detach().bfloat16().view(torch.int16) for weight in model.parameters()]


def sizes(folder: Path) -> Table:
    """Train in float32 on the Python language reference, and publish single steps in bfloat16."""
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(SMOLLM2)("\n".join(topics.values())[:50_000], return_tensors="pt")
    batches = iter(ids.input_ids[0].split(512))
    # The checkpoint is bfloat16, so each weight starts as far as can be from its next rounding. Spread the
    # weights between their neighbours, as a long run does, or the first deltas would be too small.
    for weight in model.parameters():
        weight.data.view(torch.int32).add_(
            torch.randint_like(weight, -(2**15) + 1, 2**15, dtype=torch.int32) * (weight != 0)
        )
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATES[0], fused=True)
    publisher = st.deltas.Publisher(model, folder, torch.bfloat16)

    def step(rate: float) -> None:
        optimizer.param_groups[0]["lr"], batch = rate, next(batches).view(4, -1)
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(WARM_UP_STEPS):
        step(RATES[0])
    publisher.publish()
    rows: list[Row] = []
    for rate in RATES:
        before = _bits(model)
        step(rate)
        flipped = [old ^ new for old, new in zip(before, _bits(model))]
        entries, changed = sum(map(torch.numel, flipped)), sum(int(one.count_nonzero()) for one in flipped)
        xor = min(
            sum(len(zstandard.compress(one.numpy().data, level)) for one in flipped) for level in (1, 3)
        )
        ours = (folder / f"{publisher.publish():08}.delta.safetensors").stat().st_size
        nbytes = {
            "Dense": 2 * entries,
            "int32 indices and values": 6 * changed,
            "XOR, then zstd": xor,
            "Ours": ours,
        }
        rows.append(
            {
                "Learning rate": f"{rate:.0e}".replace("e-0", "e-"),
                "Changed": formatted("{:.2%}", changed / entries),
                **{f"{name} (MB)": size / 1e6 for name, size in nbytes.items()},
                "Ours over indices and values": ratio(ours / (6 * changed)),
            }
        )
    return Table("sizes", "The size of one AdamW step's update", rows)


def _write_dense(model: nn.Module, path: Path, *, synced: bool) -> None:
    path.unlink(missing_ok=True)
    safetensors.torch.save_file(dict(model.named_parameters()), path)
    if synced:
        with open(path, "rb") as file:
            os.fsync(file.fileno())


def _costs_row(copies: int, folder: Path) -> Row:
    """Measure a model that has `copies` times SmolLM2's tensors, of which 1% change by one step each time."""
    one = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
    trainer, worker = (nn.ModuleList(copy.deepcopy(one) for _ in range(copies)) for _ in range(2))
    publisher, subscriber = st.deltas.Publisher(trainer, folder), st.deltas.Subscriber(worker, folder)
    publisher.publish(), subscriber.update()

    def change() -> None:
        for weight in trainer.parameters():
            count, bits = weight.numel() // 100, weight.data.view(-1).view(torch.int16)
            bits[torch.randint(len(bits), (count,))] += torch.randint(2, (count,), dtype=torch.int16) * 2 - 1

    calls = {
        "change": change,
        "Publish": publisher.publish,
        "Update": subscriber.update,
        "Dense write, to the page cache": partial(_write_dense, trainer, folder / "dense", synced=False),
        "Dense write, to the disk": partial(_write_dense, trainer, folder / "dense", synced=True),
    }
    # `compare` would repeat a call, and only the first call after a change has anything to do.
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(7 if copies == 1 else 3):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - started)
    change()
    return {
        "Weights (MB)": sum(weight.nbytes for weight in trainer.parameters()) / 1e6,
        **{name: Timing(seconds) for name, seconds in samples.items() if name != "change"},
        "Publish, peak MB": peak_increase(publisher.publish) / 1e6,
        "Update, peak MB": peak_increase(subscriber.update) / 1e6,
    }


def main() -> None:
    parser = command_line("benchmarks.deltas", __doc__)
    args = parser.parse_args()
    run = Run("deltas", parser, args)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir=args.out) as folder:
        by_rate = sizes(Path(folder, "sizes"))
        rows = [in_new_process(partial(_costs_row, copies, Path(folder, str(copies)))) for copies in (1, 10)]
    run.add("deltas", [by_rate, Table("costs", "Publishing and applying a delta of 1%", rows)])


if __name__ == "__main__":
    main()
