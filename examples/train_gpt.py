"""Train a small GPT on real text, prune it, train on, and compare with the model left dense.

    torchrun --standalone --nproc-per-node 2 examples/train_gpt.py [--text FILE]

The lines that use sparsetensor are marked with arrows.
"""

import argparse
import copy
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
parser.add_argument("--sparsity", type=float, default=0.9, help="the fraction to prune (default: 0.9)")
parser.add_argument("--steps", type=int, default=400, help="steps before pruning, and after (default: 400)")
args = parser.parse_args()
if "RANK" not in os.environ:
    parser.error("start it with: torchrun --standalone --nproc-per-node 2 examples/train_gpt.py")
if not 0 <= args.sparsity < 1 or args.steps < 1:
    parser.error("--sparsity must be at least 0 and below 1, and --steps at least 1")
try:
    text = read_text(args.text)
except OSError as error:
    parser.error(f"cannot read {args.text}: {error.strerror}")
if len(text) < 20 * CONTEXT:
    parser.error(f"{args.text} has {len(text)} bytes, and training needs at least {20 * CONTEXT}")
training_text, validation_text = text.split([len(text) - len(text) // 10, len(text) // 10])

# NCCL needs a GPU for each rank. With fewer, the ranks share them and talk through gloo.
gpus = torch.cuda.device_count()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
rank = dist.get_rank()


def train(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, title: str, *, second_half: bool
) -> float:
    """Run an ordinary training loop, the same for dense and sparse, and return the median seconds a step.

    The learning rate warms up in the first half of the run, and decays in the second.
    """
    generator = torch.Generator().manual_seed(2 * rank + second_half)
    seconds = []
    progress = tqdm(range(args.steps), title.ljust(18), disable=rank != 0, mininterval=0.5)
    for step in progress:
        schedule = 1 - step / args.steps if second_half else min(1, (step + 1) / 30)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * schedule
        started = time.perf_counter()
        optimizer.zero_grad()
        loss = model(sample(training_text, ROWS, CONTEXT, generator).to(device))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


@torch.no_grad()
def validation_loss(model: torch.nn.Module) -> float:
    return model(sample(validation_text, 256, CONTEXT, torch.Generator().manual_seed(0)).to(device)).item()


# First train a dense model.
torch.manual_seed(0)
dense = GPT(blocks=3, width=192, heads=6, context=CONTEXT).to(device)
dense_optimizer = torch.optim.AdamW(dense.parameters(), fused=True)
dense_ddp = DistributedDataParallel(dense)
train(dense_ddp, dense_optimizer, "dense", second_half=False)

# Then prune a copy of it, with its optimizer's state, and train both on.
sparse, sparse_optimizer = copy.deepcopy((dense, dense_optimizer))
mask = st.pruning.magnitude(sparse, args.sparsity)  # <--
sparse = st.sparsify(sparse, mask, optimizer=sparse_optimizer)  # <--
sparse_ddp = DistributedDataParallel(sparse)
traffic = st.distributed.register_comm_hook(sparse_ddp)  # <--

sparse_seconds = train(sparse_ddp, sparse_optimizer, f"{args.sparsity:.0%} sparse", second_half=True)
dense_seconds = train(dense_ddp, dense_optimizer, "dense, to compare", second_half=True)

if rank == 0:
    state = st.summary(sparse, sparse_optimizer)
    rows = [
        ("validation loss (nats per byte)", validation_loss(dense), validation_loss(sparse)),
        ("state (MB)", st.summary(dense, dense_optimizer).packed_bytes / 1e6, state.packed_bytes / 1e6),
        ("sent per step (MB)", traffic.bytes_dense / args.steps / 1e6, traffic.bytes_sent / args.steps / 1e6),
        ("time per step (ms)", dense_seconds * 1e3, sparse_seconds * 1e3),
    ]
    setup = f"{dist.get_world_size()} ranks, {device.type}"
    print(f"\n{state}\n\n{setup:30}{'dense':>10}{'sparse':>10}{'ratio':>8}")
    for name, left, right in rows:
        print(f"{name:30}{left:10.3f}{right:10.3f}{right / max(left, 1e-12):8.2f}")
dist.barrier()
dist.destroy_process_group()
