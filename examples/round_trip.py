"""Prune a language model, fine-tune it fully and with LoRA, merge, save, load it again, and generate.

    python examples/round_trip.py [--model NAME_OR_FOLDER] [--text FILE] [--out FOLDER]

Each stage runs in a new process, so it starts from a folder and has a peak of its own. The dense model goes
through the same stages. The lines that use sparsetensor are marked with arrows.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from byte_gpt import read_text
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from wide_products import widen_slow_products

import sparsetensor as st
from sparsetensor.integrations.huggingface import save_pretrained  # <-- and from_pretrained now reads them
from sparsetensor.integrations.peft import keep_sparse  # <--

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TEST_ROWS, NEW_TOKENS = 16, 24


class Rows(NamedTuple):
    """Three parts of the text, as rows of tokens."""

    calibration: torch.Tensor
    training: torch.Tensor
    test: torch.Tensor


class Figures(NamedTuple):
    """What a stage has measured. Its speed is that of training if it trains, and otherwise of generation."""

    perplexity: float
    megabytes: float
    peak_megabytes: float
    tokens_a_second: float
    text: list[int]


def prune(model: PreTrainedModel, rows: Rows, sparsity: float) -> tuple[PreTrainedModel, None]:
    return (st.prune(model, sparsity, [rows.calibration]) if sparsity else model), None  # <--


def fine_tune(model: PreTrainedModel, rows: Rows, sparsity: float) -> tuple[PreTrainedModel, float]:
    from bitsandbytes.optim import AdamW8bit

    # The dense model gets OnValues too, since bfloat16 would round away its small updates otherwise.
    optimizer = st.optim.OnValues(model.parameters(), AdamW8bit, lr=1e-4)  # <--
    return model, train(model, optimizer, rows.training)


def fine_tune_with_lora(model: PreTrainedModel, rows: Rows, sparsity: float) -> tuple[PreTrainedModel, float]:
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    adapted = get_peft_model(model, keep_sparse(config) if sparsity else config)  # <--
    speed = train(adapted, torch.optim.AdamW(adapted.parameters(), lr=5e-4), rows.training)
    return adapted.merge_and_unload(), speed


def only_load(model: PreTrainedModel, rows: Rows, sparsity: float) -> tuple[PreTrainedModel, None]:
    return model, None


# Each stage, with the folders that it reads and writes.
STAGES = {
    "pruned": (prune, None, "start"),
    "fine-tuned fully": (fine_tune, "start", "full"),
    "with LoRA, merged": (fine_tune_with_lora, "start", "lora"),
    "that, loaded again": (only_load, "lora", None),
}


def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer, rows: torch.Tensor) -> float:
    """Take a step on each row, at a falling rate, and return the tokens trained on a second."""
    schedule, seconds = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(rows)), []
    widen_slow_products(model).train()
    for row in rows.to(DEVICE).split(1):
        started = time.perf_counter()
        loss = model(input_ids=row, labels=row, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        loss.item()  # Waits for a GPU.
        seconds.append(time.perf_counter() - started)
    model.eval()
    return rows.shape[1] / statistics.median(seconds)


@torch.no_grad()
def measure(model: PreTrainedModel, rows: torch.Tensor, training_speed: float | None) -> Figures:
    widen_slow_products(model)
    losses = [model(input_ids=row, labels=row, use_cache=False).loss for row in rows.to(DEVICE).split(1)]
    prompt, seconds = rows[:1, :8].to(DEVICE), []
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    for _ in range(3):  # The first round on a machine also compiles kernels.
        started = time.perf_counter()
        text = model.generate(prompt, do_sample=False, pad_token_id=0, **lengths)[0].tolist()
        seconds.append(time.perf_counter() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Figures(
        torch.stack(losses).float().mean().exp().item(),
        st.summary(model).packed_bytes / 1e6,  # <--
        (torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else peak) / 1e6,
        training_speed or NEW_TOKENS / min(seconds),
        text,
    )


def run_stage(stage: str, model_name: str, folder: Path, rows: Rows, sparsity: float) -> Figures:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    work, source, target = STAGES[stage]
    model = AutoModelForCausalLM.from_pretrained(
        folder / source if source else model_name, dtype=torch.bfloat16
    )
    model, training_speed = work(model.to(DEVICE), rows, sparsity)
    if target and sparsity:
        save_pretrained(model, folder / target)  # <--
    elif target:
        model.save_pretrained(folder / target)
    if target:
        AutoTokenizer.from_pretrained(model_name).save_pretrained(folder / target)
    return measure(model, rows.test, training_speed)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a causal language model or its folder"
    )
    add("--text", type=Path, help="UTF-8 text (default: the Python language reference)")
    add("--sparsity", type=float, default=0.5, help="the fraction to prune (default: 0.5)")
    add("--rows", type=int, default=32, help="rows to calibrate on (default: 32)")
    add("--steps", type=int, default=40, help="steps of fine-tuning, of a row each (default: 40)")
    add("--context", type=int, default=256, help="tokens in a row (default: 256)")
    add("--out", type=Path, help="where to keep the folders (default: nowhere)")
    args = parser.parse_args()
    if not 0 < args.sparsity < 1 or min(args.rows, args.steps) < 1 or args.context < 8:
        parser.error("--sparsity must lie between 0 and 1, --rows and --steps above 0, and --context above 7")
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        text = read_text(args.text).numpy().tobytes().decode("utf-8-sig")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    counts, ids = [args.rows, args.steps, TEST_ROWS], tokenizer(text, verbose=False)["input_ids"]
    if len(ids) < (needed := sum(counts) * args.context):
        parser.error(f"the text has {len(ids):,} tokens, and these options need {needed:,}")
    rows = Rows(*(part.clone() for part in torch.tensor(ids[:needed]).view(-1, args.context).split(counts)))

    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["peft", "sparsetensor.integrations.huggingface"])  # Imported only once.
    lines = [f"{'':20}{'perplexity':>18}{'weights (MB)':>18}{'peak (MB)':>18}{'tokens per second':>18}"]
    lines.append(f"{'':20}" + 4 * f"{'dense':>10}{'packed':>8}")
    with tempfile.TemporaryDirectory() as scratch:
        for stage in STAGES:
            both = {}
            for kind, sparsity in {"dense": 0, "packed": args.sparsity}.items():
                print(f"{kind}: {stage}", file=sys.stderr)
                with ProcessPoolExecutor(1, processes) as process:
                    folder = (args.out or Path(scratch)) / kind
                    both[kind] = process.submit(run_stage, stage, args.model, folder, rows, sparsity).result()
            pairs = zip(both["dense"], both["packed"], (2, 1, 0, 1))
            lines.append(
                f"{stage:20}" + "".join(f"{a:10.{digits}f}{b:8.{digits}f}" for a, b, digits in pairs)
            )
    for kind, figures in both.items():
        print(f"{kind}: {tokenizer.decode(figures.text)!r}")
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
