"""Fine-tune a pruned language model as a pipeline, save it, and generate from that folder in one process.

    sparsetensor prune HuggingFaceTB/SmolLM2-135M-Instruct pruned --sparsity 0.5 --text book.txt
    torchrun --standalone --nproc-per-node 2 examples/finetune_stages.py pruned fine-tuned [--text FILE]
    mpiexec -n 2 python examples/finetune_stages.py pruned fine-tuned [--text FILE]

Each rank reads only its own stage from the folder. The lines that use sparsetensor are marked with arrows.
"""

import argparse
import os
from pathlib import Path

import torch
import transformers
from byte_gpt import read_text
from wide_products import widen_slow_products

import sparsetensor as st
from sparsetensor.integrations.huggingface import from_pretrained, pipeline, save_pretrained

TEST_ROWS = 8

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a pruned causal language model's folder or name")
parser.add_argument("out", type=Path, help="the folder to write")
parser.add_argument("--text", type=Path, help="UTF-8 text (default: the Python language reference)")
parser.add_argument("--stages", type=int, default=2, help="further ranks form replicas (default: 2)")
parser.add_argument("--steps", type=int, default=20, help="default: 20")
parser.add_argument("--rows", type=int, default=4, help="rows in a step (default: 4)")
parser.add_argument("--context", type=int, default=128, help="tokens in a row (default: 128)")
args = parser.parse_args()
if min(args.steps, args.rows) < 1 or args.context < 8:
    parser.error("--steps and --rows must lie above 0, and --context above 7")
transformers.logging.disable_progress_bar()
try:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(read_text(args.text).numpy().tobytes().decode("utf-8-sig"), verbose=False)["input_ids"]
except (OSError, ValueError) as error:
    parser.error(str(error))
if len(ids) < (needed := (TEST_ROWS + args.steps * args.rows) * args.context):
    parser.error(f"the text has {len(ids):,} tokens, and these options need {needed:,}")
training, test = torch.tensor(ids[:needed]).view(-1, args.context).split([args.steps * args.rows, TEST_ROWS])
if "OMP_NUM_THREADS" not in os.environ:  # torchrun sets it. Under mpiexec, each rank would take every core.
    torch.set_num_threads(1)

device = "cuda" if torch.cuda.is_available() else "cpu"
options = {"stages": args.stages, "microbatches": args.rows, "device": device, "dtype": torch.bfloat16}
pipe = widen_slow_products(pipeline(args.model, **options))  # <--
optimizer = st.optim.OnValues(pipe.parameters(), torch.optim.AdamW, lr=3e-4, fused=True)  # <--
before = pipe.evaluate(test, test).exp()  # <--

pipe.train()
for step, rows in enumerate(training.split(args.rows)):
    optimizer.zero_grad()
    loss = pipe.step(rows, rows)  # <-- the token ids, and the labels
    pipe.clip_grad_norm_(1.0)  # <--
    optimizer.step()
    if pipe.rank == 0 and step % 5 == 0:
        print(f"step {step:3}  loss {loss:.3f}", flush=True)
print(f"rank {pipe.rank} holds {st.summary(pipe, optimizer).packed_bytes / 1e6:.0f} MB of state", flush=True)

after = pipe.eval().evaluate(test, test).exp()
save_pretrained(pipe, args.out)  # <--
pipe.close()

if pipe.rank == 0:
    tokenizer.save_pretrained(args.out)
    model = from_pretrained(args.out).to(device)  # <-- an ordinary model, in this process alone
    text = model.generate(test[:1, :6].to(device), max_new_tokens=24, do_sample=False, pad_token_id=0)[0]
    print(f"from {args.out}: {tokenizer.decode(text)!r}")
    print(f"perplexity: {before:.2f} before, {after:.2f} after")
