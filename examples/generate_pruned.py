"""Pack a pretrained language model in bfloat16 at 50%, generate with it, and compare with the dense model.

    python examples/generate_pruned.py [--model NAME_OR_FOLDER] [--sparsity 0.5] [--prompt TEXT]

The lines that use sparsetensor are marked with arrows.
"""

import argparse
import copy
import statistics
import time

import torch
from byte_gpt import read_text
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparsetensor as st

CALIBRATION_ROWS, CONTEXT, ROUNDS = 8, 128, 3

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a causal language model or its folder"
)
parser.add_argument("--sparsity", type=float, default=0.5, help="the fraction to prune (default: 0.5)")
parser.add_argument(
    "--prompt", default="The best way to learn a new language is", help="the text to go on from"
)
parser.add_argument("--tokens", type=int, default=40, help="how many to generate (default: 40)")
args = parser.parse_args()
if not 0 <= args.sparsity < 1 or args.tokens < 1:
    parser.error("--sparsity must be at least 0 and below 1, and --tokens at least 1")
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
try:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    dense = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
except (OSError, ValueError) as error:
    parser.error(f"cannot load {args.model}: {error}")
prompt = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False).to(device)
if prompt["input_ids"].numel() == 0:
    parser.error("--prompt must hold at least one token")
length = prompt["input_ids"].numel() + args.tokens
if length > (most := getattr(dense.config, "max_position_embeddings", length)):
    parser.error(f"--prompt and --tokens come to {length} tokens, and {args.model} takes at most {most}")

# Wanda weighs each weight by the inputs that it meets. The embedding and the head stay dense.
text = tokenizer(read_text().numpy().tobytes().decode(), return_tensors="pt", verbose=False)["input_ids"]
batches = [{"input_ids": row[None].to(device)} for row in text[0].split(CONTEXT)[:CALIBRATION_ROWS]]
packed = copy.deepcopy(dense)
embedding_and_head = [packed.get_input_embeddings(), packed.get_output_embeddings()]
keep_dense = [
    torch.nn.Embedding,
    *(name for name, module in packed.named_modules() if module in embedding_and_head),
]
mask = st.pruning.wanda(packed, args.sparsity, batches, budget="row", power=1, exclude=keep_dense)  # <--
packed = st.sparsify(packed, mask)  # <--


def generate(model: torch.nn.Module) -> tuple[str, float]:
    """Continue the prompt, and return the new text and the tokens generated a second."""
    started = time.perf_counter()
    ids = model.generate(
        **prompt,
        min_new_tokens=args.tokens,
        max_new_tokens=args.tokens,
        do_sample=False,
        repetition_penalty=1.3,
        pad_token_id=tokenizer.eos_token_id,
    )
    new = ids[0, -args.tokens :].tolist()
    return tokenizer.decode(new), args.tokens / (time.perf_counter() - started)


models = {"dense, not pruned": dense, "pruned and packed": packed}
for name, model in models.items():  # The first call on a machine also compiles kernels.
    continuation, _ = generate(model)
    print(f"\n{name}: {args.prompt}{continuation}")

dense_speeds, packed_speeds = [], []
for _ in range(ROUNDS):  # The two take turns, so that a busy moment slows both.
    for model, speeds in ((dense, dense_speeds), (packed, packed_speeds)):
        _, speed = generate(model)
        speeds.append(speed)


def megabytes(model: torch.nn.Module, *, pruned_only: bool) -> float:
    parameters = st.summary(model).rows  # <--
    return sum(row.packed_bytes for row in parameters if row.name in mask or not pruned_only) / 1e6


rows = [
    ("pruned layers (MB)", megabytes(dense, pruned_only=True), megabytes(packed, pruned_only=True)),
    ("whole model (MB)", megabytes(dense, pruned_only=False), megabytes(packed, pruned_only=False)),
    ("tokens per second", statistics.median(dense_speeds), statistics.median(packed_speeds)),
]
print(f"\n{f'bfloat16, {args.sparsity:.0%}, {device.type}':24}{'dense':>10}{'packed':>10}{'ratio':>8}")
for name, left, right in rows:
    print(f"{name:24}{left:10.2f}{right:10.2f}{right / left:8.2f}")
