"""Train a small GPT on real text twice: dense, and pruned as soon as its mask has settled (Early-Bird).

    torchrun --standalone --nproc-per-node 2 examples/train_gpt.py [--text FILE]

The lines that use sparsetensor are marked with arrows.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from byte_gpt import GPT, read_text, sample
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import sparsetensor as st

ROWS, CONTEXT, LEARNING_RATE = 8, 64, 2e-3

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--text", type=Path, help="a text file (default: the Python language reference)")
parser.add_argument("--sparsity", type=float, default=0.8, help="the fraction to prune (default: 0.8)")
parser.add_argument("--steps", type=int, default=800, help="the steps of each run (default: 800)")
args = parser.parse_args()
if "RANK" not in os.environ:
    parser.error("start it with: torchrun --standalone --nproc-per-node 2 examples/train_gpt.py")
if not 0 <= args.sparsity < 1 or args.steps < 20:
    parser.error("--sparsity must be at least 0 and below 1, and --steps at least 20")
try:
    text = read_text(args.text)
except OSError as error:
    parser.error(f"cannot read {args.text}: {error.strerror}")
if len(text) < 20 * CONTEXT:
    parser.error(f"{args.text} has {len(text)} bytes, and training needs at least {20 * CONTEXT}")
WARM_UP, EVERY = args.steps // 20, max(1, args.steps // 100)
training_text, validation_text = text.split([len(text) - len(text) // 10, len(text) // 10])

# NCCL needs a GPU for each rank. With fewer, the ranks share them and talk through gloo.
gpus = torch.cuda.device_count()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
rank = dist.get_rank()


def train(title: str, sparsity: float) -> tuple[object, list[float]]:
    """Train a new model. Return its summary, and the figures of the final table."""
    torch.manual_seed(0)
    model = GPT(blocks=3, width=192, heads=6, context=CONTEXT).to(device)
    pruner = None
    if sparsity:
        options = {"budget": "uniform", "average": 0.8, "include": "*"}
        pruner = st.pruning.EarlyBird(model, sparsity, start=WARM_UP, every=EVERY, **options)  # <--
    ddp = DistributedDataParallel(model)
    traffic = st.distributed.register_comm_hook(ddp)  # <--
    groups = [{"params": [p for p in model.parameters() if (p.dim() > 1) == kind]} for kind in (True, False)]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    generator, seconds = torch.Generator().manual_seed(rank), []
    progress = tqdm(range(1, args.steps + 1), title.ljust(12), disable=rank != 0, mininterval=0.5)
    for step in progress:
        rate = LEARNING_RATE * min(step / WARM_UP, 1, 3 * (args.steps + 1 - step) / args.steps)
        density = 1 - pruner.metrics()["sparsity"] if pruner else 1  # <--
        # A neuron with fewer inputs learns best with a higher rate.
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = rate / density**0.5, rate
        started, sent_before = time.perf_counter(), traffic.bytes_sent
        optimizer.zero_grad()
        loss = ddp(sample(training_text, ROWS, CONTEXT, generator).to(device))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if pruner and pruner.step(optimizer) and rank == 0:  # <--
            progress.write(
                f"The mask has settled at step {step}, and the model is now {sparsity:.0%} sparse."
            )
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        seconds.append(time.perf_counter() - started)

    with torch.no_grad():
        loss = model(sample(validation_text, 512, CONTEXT, torch.Generator().manual_seed(0)).to(device))
    summary, sent = st.summary(model, optimizer), traffic.bytes_sent - sent_before  # <--
    if pruner and not pruner.metrics()["sparsity"] and rank == 0:
        print("The mask has not settled, so the model is still dense. Give the run more --steps.")
    return summary, [loss.item(), summary.packed_bytes / 1e6, sent / 1e6, statistics.median(seconds) * 1e3]


_, dense_figures = train("dense", sparsity=0)
sparse_summary, sparse_figures = train(f"{args.sparsity:.0%} sparse", args.sparsity)
if rank == 0:
    names = [
        "validation loss (nats per byte)",
        "state at the end (MB)",
        "sent in the last step (MB)",
        "median time per step (ms)",
    ]
    setup = f"{dist.get_world_size()} ranks, {device.type}"
    print(f"\n{sparse_summary}\n\n{setup:32}{'dense':>10}{'sparse':>10}{'ratio':>8}")
    for name, dense, sparse in zip(names, dense_figures, sparse_figures):
        print(f"{name:32}{dense:10.3f}{sparse:10.3f}{sparse / max(dense, 1e-12):8.3f}")
dist.barrier()
dist.destroy_process_group()
