"""A data-parallel run that survives the loss of a rank: torchrun restarts it, and it resumes exactly.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/train_resumable.py FOLDER

Kill one of the ranks while it runs, and watch. The lines that use sparsetensor are marked with arrows.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from byte_gpt import GPT, read_text, sample
from torch.nn.parallel import DistributedDataParallel

import sparsetensor as st

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path, help="for checkpoints; all ranks must see it")
parser.add_argument("--steps", type=int, default=500, help="default: 500")
parser.add_argument("--top-k", type=float, metavar="DENSITY", help="send only this fraction of kept values")
args = parser.parse_args()
if "RANK" not in os.environ:
    parser.error("start it with torchrun: see --help")

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
if on_gpus:
    torch.cuda.set_device(device)
# torchrun's store outlives a restart, and still holds the addresses of the ranks that are gone.
store, rank, world = next(dist.rendezvous("env://"))
store = dist.PrefixStore(f"attempt {os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
dist.init_process_group("nccl" if on_gpus else "gloo", store=store, rank=rank, world_size=world)

torch.manual_seed(0)
text = read_text()
model = GPT(blocks=2, width=128, heads=4, context=64).to(device)
model = st.sparsify(model, st.pruning.magnitude(model, 0.9, budget="uniform"))  # <--
ddp = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
top_k = st.distributed.TopKState(args.top_k) if args.top_k else None  # <--
st.distributed.register_comm_hook(ddp, top_k)  # <--

steps_done = 0
if (args.folder / "latest").exists():
    steps_done = int((args.folder / "latest").read_text())
    stored = torch.load(args.folder / f"step{steps_done}-rank{rank}.pt", map_location=device)
    model.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    if top_k:
        top_k.load_state_dict(stored["top_k"])  # <-- Each rank has residuals of its own.
args.folder.mkdir(parents=True, exist_ok=True)
print(f"rank {rank} is process {os.getpid()}, and starts at step {steps_done}\n", end="", flush=True)

for step in range(steps_done + 1, args.steps + 1):
    generator = torch.Generator().manual_seed(step * world + rank)  # A resumed run gets the same batches.
    loss = ddp(sample(text, rows=8, context=64, generator=generator).to(device))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        stored = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        stored["top_k"] = top_k.state_dict() if top_k else None  # <--
        torch.save(stored, args.folder / f"step{step}-rank{rank}.pt")
        dist.barrier()  # A checkpoint counts only once every rank has written its file.
        if rank == 0:
            (args.folder / "latest.partial").write_text(str(step))
            (args.folder / "latest.partial").replace(args.folder / "latest")
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
        (args.folder / f"step{step - 20}-rank{rank}.pt").unlink(missing_ok=True)

if rank == 0:
    st.save(model, args.folder / "model.safetensors")  # <--
dist.barrier()
dist.destroy_process_group()
