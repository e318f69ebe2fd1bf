"""Prune a pretrained distilgpt2, fine-tune it with Trainer, and compare with torch.nn.utils.prune.

    python examples/finetune_distilgpt2.py [--text FILE] [--save FILE] [--methods ...]

By default there are three runs: a magnitude mask under prune, the same mask packed, and Wanda's mask. All
get the same batches and dropout, each in a process of its own so that its peak memory is its own. The lines
that use sparsetensor are marked with arrows.
"""

import argparse
import math
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from byte_gpt import read_text
from torch.nn.utils import prune
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import sparsetensor as st
from sparsetensor.integrations.huggingface import PruningCallback

ROWS, CONTEXT, VALIDATION_ROWS = 4, 128, 32
METHODS = ("dense", "prune", "magnitude", "wanda", "snip", "gradual")


def fine_tune(method: str, args: argparse.Namespace, tokens: list[list[int]]) -> dict[str, float]:
    """Prune a fresh copy of the model by one method, fine-tune it, and return its column of the table."""
    data = [{"input_ids": row, "labels": row} for row in tokens]
    model = AutoModelForCausalLM.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as folder:
        options = TrainingArguments(
            folder,
            max_steps=args.steps,
            learning_rate=1e-3,
            warmup_steps=args.steps // 10,
            per_device_train_batch_size=ROWS,
            per_device_eval_batch_size=ROWS,
            save_strategy="no",
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = Trainer(
            model, options, train_dataset=data[VALIDATION_ROWS:], eval_dataset=data[:VALIDATION_ROWS]
        )
        figures = {"perplexity, pretrained": math.exp(trainer.evaluate()["eval_loss"])}

        if method == "gradual":
            end = args.steps * 3 // 4 + 1
            pruner = st.pruning.Gradual(model, args.sparsity, end=end, every=2, include="*")  # <--
            trainer.add_callback(PruningCallback(pruner))  # <--
        elif method == "prune":
            apply_with_prune(model, find_mask("magnitude", model, args.sparsity, tokens))
        elif method != "dense":
            st.sparsify(model, find_mask(method, model, args.sparsity, tokens))  # <--

        figures["perplexity, at the first step"] = math.exp(trainer.evaluate()["eval_loss"])
        seconds = trainer.train().metrics["train_runtime"]
        figures["perplexity, fine-tuned"] = math.exp(trainer.evaluate()["eval_loss"])
    figures["weights, masks and Adam (MB)"] = state_bytes(model, trainer.optimizer) / 1e6
    figures["peak memory (MB)"] = peak_bytes() / 1e6
    figures["time per step (s)"] = seconds / args.steps
    if method == args.methods[-1] and args.save:
        st.save(model, args.save)  # <--
    return figures


def find_mask(
    method: str, model: torch.nn.Module, sparsity: float, tokens: list[list[int]]
) -> dict[str, torch.Tensor]:
    if method == "magnitude":
        return st.pruning.magnitude(model, sparsity, budget="uniform")  # <--
    rows = torch.tensor(tokens[VALIDATION_ROWS : 2 * VALIDATION_ROWS], device=next(model.parameters()).device)
    batches = [{"input_ids": ids, "labels": ids} for ids in rows.split(ROWS)]
    if method == "wanda":
        return st.pruning.wanda(model, sparsity, batches, budget="row", power=1)  # <--
    return st.pruning.snip(model, sparsity, batches, budget="uniform")  # <--


def apply_with_prune(model: torch.nn.Module, mask: dict[str, torch.Tensor]) -> None:
    """Mask the model with torch.nn.utils.prune, which needs a tied weight masked once in each module."""
    by_parameter = {model.get_parameter(name): keep for name, keep in mask.items()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in by_parameter:
                prune.custom_from_mask(module, name, by_parameter[parameter])


def state_bytes(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Count what is held between steps. prune keeps a float mask and a masked copy beside each weight."""
    masks = sum(buffer.nbytes for name, buffer in model.named_buffers() if name.endswith("weight_mask"))
    return st.summary(model, optimizer).packed_bytes + 2 * masks  # <--


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a causal language model or its folder"
    )
    parser.add_argument("--text", type=Path, help="a text file (default: the Python language reference)")
    parser.add_argument("--sparsity", type=float, default=0.8, help="the fraction to prune (default: 0.8)")
    parser.add_argument("--steps", type=int, default=100, help="steps of fine-tuning (default: 100)")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["prune", "magnitude", "wanda"])
    parser.add_argument("--save", type=Path, help="write the last run's model to this .safetensors file")
    args = parser.parse_args()
    if not 0 <= args.sparsity < 1 or args.steps < 1:
        parser.error("--sparsity must be at least 0 and below 1, and --steps at least 1")
    if args.save and (args.save.is_dir() or not args.save.parent.is_dir()):
        parser.error("--save must name a file in a folder that exists")
    if args.save and args.methods[-1] in ("dense", "prune"):
        parser.error("--save writes the last of --methods, so that must be one that packs the model")
    try:
        text = read_text(args.text).numpy().tobytes().decode(errors="replace")
        ids = AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
    except OSError as error:
        parser.error(str(error))
    tokens = [ids[start : start + CONTEXT] for start in range(0, len(ids) - CONTEXT + 1, CONTEXT)]
    if len(tokens) < 2 * VALIDATION_ROWS:
        parser.error(f"the text has {len(ids)} tokens, and this needs {2 * VALIDATION_ROWS * CONTEXT}")

    results = {}
    for method in args.methods:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[method] = process.submit(fine_tune, method, args, tokens).result()
    setup = f"{args.sparsity:.0%} sparse, {args.steps} steps"
    print(f"\n{setup:30}", *(f"{method:>11}" for method in results))
    for name in results[method]:
        print(f"{name:30}", *(f"{figures[name]:11.5g}" for figures in results.values()))


if __name__ == "__main__":
    main()
