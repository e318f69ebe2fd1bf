"""Pretrain a Llama from a config on a text file, and prune it during the run, in any parallel mode.

    python examples/pretrain.py FOLDER --text book.txt
    torchrun --standalone --nproc-per-node 2 examples/pretrain.py FOLDER --mode fsdp --method rigl

The run writes its metrics to FOLDER/log.jsonl, and ends with a packed model in FOLDER/model. Start it again
with the same folder, and it resumes from its last checkpoint, even on another number of ranks. The tokens are
the text's bytes, and every mode trains the same model on the same batches.
"""

import argparse
import json
import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from byte_gpt import read_text, sample
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import sparsetensor as st
from sparsetensor.integrations.huggingface import parallelize, pipeline, save_pretrained

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument(
    "folder", type=Path, help="for the log, the checkpoints and the model; all ranks must see it"
)
parser.add_argument("--text", type=Path, help="a text file (default: the Python language reference)")
parser.add_argument("--config", type=Path, help="a Llama's config.json (default: 4 blocks of width 128)")
parser.add_argument(
    "--mode", choices=["ddp", "fsdp", "tensor", "pipeline"], default="ddp", help="default: ddp"
)
parser.add_argument(
    "--method", choices=["gradual", "rigl", "set", "early-bird"], default="gradual", help="default: gradual"
)
parser.add_argument("--sparsity", type=float, default=0.8, help="default: %(default)s")
parser.add_argument("--steps", type=int, default=600, help="default: %(default)s")
parser.add_argument(
    "--rows", type=int, default=12, help="rows in a batch, over all ranks (default: %(default)s)"
)
parser.add_argument("--context", type=int, default=64, help="bytes in a row (default: %(default)s)")
parser.add_argument("--learning-rate", type=float, default=2e-3, help="default: %(default)s")
parser.add_argument(
    "--save-every", type=int, default=100, help="steps between checkpoints (default: %(default)s)"
)
args = parser.parse_args()
log_file = args.folder / "log.jsonl"
# This file names the last complete checkpoint, and holds the options that a resumed run must repeat.
latest = args.folder / "latest.json"
options = {
    key: value for key, value in vars(args).items() if key not in ("folder", "text", "config", "save_every")
}
stored = json.loads(latest.read_text()) if latest.exists() else None
for key, value in stored["options"].items() if stored else ():
    if options[key] != value:
        parser.error(
            f"the run in {args.folder} has --{key.replace('_', '-')} {value}: pass that, or a new folder"
        )
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
try:
    text = read_text(args.text)
    config = LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=344, num_hidden_layers=4, num_attention_heads=4
    )
    config = LlamaConfig.from_json_file(args.config) if args.config else config
except (OSError, json.JSONDecodeError) as error:
    parser.error(f"cannot read --text or --config: {error}")
if len(text) < 20 * args.context or config.vocab_size < 256:
    parser.error(f"training needs {20 * args.context} bytes of text, and a vocabulary of at least 256")
if args.steps < 20 or args.save_every < 1 or (args.mode in ("ddp", "fsdp") and args.rows % ranks):
    parser.error(f"--steps must be at least 20, --save-every at least 1, and --rows a multiple of {ranks}")
training_text, validation_text = text.split([len(text) - len(text) // 10, len(text) // 10])

on_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpus else torch.device("cpu")
if on_gpus:
    torch.cuda.set_device(device)
store = dist.HashStore()
if "RANK" in os.environ:  # torchrun's store outlives a restart, and holds the addresses of the old ranks.
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], next(dist.rendezvous("env://"))[0])
dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", store=store, rank=rank, world_size=ranks)
mesh = init_device_mesh(device.type, (ranks,))

# Build the model. Except under DDP, no rank ever holds all of it.
torch.manual_seed(0)
if args.mode == "pipeline":
    model = pipeline(config, transport="torch", device=device)
else:
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    if args.mode == "tensor":
        parallelize(model, mesh)
    if args.mode == "fsdp":
        for module in (*model.model.layers, model):
            st.distributed.fully_shard(module, mesh=mesh)
    st.distributed.materialize(model, device=device)

# Make the pruner. It leaves the embedding and the head dense.
every, end = max(1, args.steps // 50), args.steps * 3 // 4
if args.method == "gradual":
    pruner = st.pruning.Gradual(model, args.sparsity, start=args.steps // 4, end=end, every=every)
elif args.method == "early-bird":
    pruner = st.pruning.EarlyBird(
        model, args.sparsity, start=args.steps // 10, every=every, budget="uniform", average=0.8
    )
else:
    regrow = "gradient" if args.method == "rigl" else "random"
    pruner = st.pruning.RigL(model, args.sparsity, end=end, every=every, regrow=regrow)

# The pruned weights get a group of their own, since their learning rate rises as their density falls.
pruned = pruner.parameters()
groups = [{"params": pruned}, {"params": [p for p in model.parameters() if p not in set(pruned)]}]
optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
wrapped = DistributedDataParallel(model) if args.mode == "ddp" else model
traffic = st.distributed.register_comm_hook(wrapped) if args.mode == "ddp" else None


def loss_of(batch: torch.Tensor) -> torch.Tensor:
    """Return the batch's mean loss. With gradients enabled, also run backward and clip the gradients."""
    if args.mode == "pipeline":
        if not torch.is_grad_enabled():
            return model.evaluate(batch, batch)
        loss = model.step(batch, batch)
        model.clip_grad_norm_(1.0)
        return loss
    batch = (batch if args.mode == "tensor" else batch.chunk(ranks)[rank]).to(device)
    loss = wrapped(batch, labels=batch, use_cache=False).loss
    if torch.is_grad_enabled():
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    dist.all_reduce(mean := loss.detach() / ranks)
    return mean


def sharded_state() -> dict[str, object]:
    """Return the state that goes through torch.distributed.checkpoint."""
    if args.mode in ("ddp", "pipeline"):
        return {"pruner": pruner.state_dict()}
    return {"pruner": pruner.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer)}


def save(checkpoint: Path) -> None:
    dcp.save(sharded_state(), checkpoint_id=checkpoint)
    if args.mode != "ddp" or rank == 0:
        st.save(model, checkpoint / "model.safetensors")
    if args.mode == "pipeline":
        model.save_optimizer(optimizer, checkpoint / "optimizer.safetensors")
    if args.mode == "ddp" and rank == 0:
        torch.save(optimizer.state_dict(), checkpoint / "optimizer.pt")
    if rank == 0:  # The checkpoint counts only once it is complete. Then the previous one can go.
        previous = json.loads(latest.read_text())["checkpoint"] if latest.exists() else None
        latest.with_suffix(".partial").write_text(
            json.dumps({"checkpoint": checkpoint.name, "options": options})
        )
        latest.with_suffix(".partial").replace(latest)
        if previous:
            shutil.rmtree(args.folder / previous)
    dist.barrier()


def load(checkpoint: Path) -> None:
    st.load(model, checkpoint / "model.safetensors")  # This comes first, since it brings the masks.
    dcp.load(state := sharded_state(), checkpoint_id=checkpoint)
    if args.mode == "pipeline":
        model.load_optimizer(optimizer, checkpoint / "optimizer.safetensors")
    elif args.mode == "ddp":
        optimizer.load_state_dict(torch.load(checkpoint / "optimizer.pt", map_location=device))
    else:
        set_optimizer_state_dict(model, optimizer, state["optimizer"])
    pruner.load_state_dict(state["pruner"])


args.folder.mkdir(parents=True, exist_ok=True)
if stored:
    load(args.folder / stored["checkpoint"])
if rank == 0:
    if log_file.exists():  # The steps after the checkpoint are about to be repeated.
        lines = log_file.read_text().splitlines(keepends=True)
        log_file.write_text("".join(line for line in lines if json.loads(line)["step"] <= pruner.steps))
    print(f"{args.mode} on {ranks} ranks, starting after step {pruner.steps}", flush=True)

validation_batch = sample(validation_text, 8 * args.rows, args.context - 1, torch.Generator().manual_seed(0))
for step in range(pruner.steps + 1, args.steps + 1):
    rate = args.learning_rate * min(10 * step / args.steps, 1, 3 * (args.steps + 1 - step) / args.steps)
    density = max(1e-3, 1 - pruner.metrics()["sparsity"])
    optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = rate / density**0.5, rate
    optimizer.zero_grad()
    loss = loss_of(sample(training_text, args.rows, args.context - 1, torch.Generator().manual_seed(step)))
    optimizer.step()
    pruner.step(optimizer)
    if step % (args.steps // 20) == 0 or step == args.steps:
        with torch.no_grad():
            log = {"step": step, "loss": loss.item(), "validation_loss": loss_of(validation_batch).item()}
        if args.mode == "fsdp":  # Without a backward pass, FSDP2 leaves the root's parameters gathered.
            model.reshard()
        log |= pruner.metrics() | ({"bytes_sent": traffic.bytes_sent} if traffic else {})
        if rank == 0:
            line = "step {step}: loss {loss:.3f}, validation {validation_loss:.3f}, sparsity {sparsity:.1%}"
            print(line.format(**log), flush=True)
            with log_file.open("a") as file:
                print(json.dumps(log), file=file)
    if step % args.save_every == 0 or step == args.steps:
        save(args.folder / f"step-{step}")

save_pretrained(model, args.folder / "model")
if rank == 0:
    print(f"The packed model is in {args.folder / 'model'}")
if args.mode == "pipeline":
    model.close()
dist.barrier()
dist.destroy_process_group()
