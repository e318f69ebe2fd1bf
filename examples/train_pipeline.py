"""Train a pruned GPT on real text as a pipeline, and write a timeline for https://ui.perfetto.dev.

    mpiexec -n 4 python examples/train_pipeline.py [--text FILE]
    torchrun --standalone --nproc-per-node 4 examples/train_pipeline.py

The lines that use sparsetensor are marked with arrows.
"""

import argparse
import os
from pathlib import Path

import torch
from byte_gpt import GPT, next_byte_loss, read_text, sample

import sparsetensor as st

ROWS, CONTEXT = 32, 64

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--text", type=Path, help="a text file (default: the Python language reference)")
parser.add_argument("--stages", type=int, default=2, help="further ranks form replicas (default: 2)")
parser.add_argument("--steps", type=int, default=200, help="default: 200")
parser.add_argument("--timeline", type=Path, default=Path("timeline.json"), help="default: timeline.json")
parser.add_argument("--save", type=Path, help="a .safetensors file for the trained model")
args = parser.parse_args()
try:
    text = read_text(args.text)
except OSError as error:
    parser.error(f"cannot read {args.text}: {error.strerror}")
if len(text) < 20 * CONTEXT or args.steps < 1:
    parser.error(f"training needs at least one step, and {20 * CONTEXT} bytes of text")
training_text, validation_text = text.split([len(text) - len(text) // 10, len(text) // 10])
if "OMP_NUM_THREADS" not in os.environ:  # torchrun sets it. Under mpiexec, each rank would take every core.
    torch.set_num_threads(1)

torch.manual_seed(0)  # Every rank makes the same model, masks and batches.
model = GPT(blocks=4, width=192, heads=6, context=CONTEXT)
st.sparsify(model, st.pruning.magnitude(model, 0.8, budget="uniform"))  # <--
device = "cuda" if torch.cuda.is_available() else "cpu"
pipe = st.pipeline.Pipeline(  # <--
    model.layers(), next_byte_loss, stages=args.stages, microbatches=4, device=device
)
del model  # This frees the other stages' layers.
optimizer = torch.optim.AdamW(pipe.parameters(), lr=3e-3, fused=True)
generator = torch.Generator().manual_seed(0)


def train_step() -> torch.Tensor:
    batch = sample(training_text, ROWS, CONTEXT, generator)
    optimizer.zero_grad()
    loss = pipe.step(batch[:, :-1], batch[:, 1:])  # <--
    pipe.clip_grad_norm_(1.0)  # <--
    optimizer.step()
    return loss


for step in range(args.steps - 1):
    loss = train_step()
    if pipe.rank == 0 and step % 20 == 0:
        print(f"step {step:4}  loss {loss:.3f}", flush=True)
with pipe.timeline(args.timeline):  # <--
    train_step()
sent, reduced = pipe.bytes_sent / args.steps / 1e6, pipe.bytes_reduced / args.steps / 1e6

pipe.eval()
batch = sample(validation_text, 128, CONTEXT, generator)
loss = pipe.evaluate(batch[:, :-1], batch[:, 1:])  # <--
if args.save:
    st.save(pipe, args.save)  # <--
if pipe.rank == 0:
    print(f"{pipe.stages} stages x {pipe.replicas} replicas; the last step's timeline is in {args.timeline}")
    print(f"rank 0 sent {sent:.2f} MB per step to other stages, and all-reduced {reduced:.2f} MB")
    print(f"validation loss, in nats per byte: {loss:.4f}")
