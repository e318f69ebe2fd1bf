"""One pretraining run of a small Llama, under DDP, and a log that saves each run's loss."""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from tokenizers import ByteLevelBPETokenizer
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import sparsetensor as st
from examples.byte_gpt import sample

from ..datasets import king_james_bible
from ..dense_baseline import use_fastest_products
from ..table import Formatted, formatted

VOCABULARY, BLOCKS, FULL_WIDTH, ROWS, CONTEXT = 512, 4, 128, 16, 64
SEEDS = (0, 1, 2)


class Recipe(NamedTuple):
    """Everything that sets one run apart from another.

    Attributes:
        width: the hidden size. The MLP is 8/3 times as wide.
        sparsity: the final sparsity, or 0 for a dense run.
        rate: the peak learning rate.
        start, end: when pruning starts and ends, as fractions of the run.
        power: the pruned weights' learning rate is multiplied by their density to the power of minus this.
        prunes_embeddings: whether the embedding and the head are pruned too.
        starts_sparse: whether the method is `RigL`, which is never dense, in place of `Gradual`.
    """

    width: int = FULL_WIDTH
    sparsity: float = 0.0
    rate: float = 2e-3
    start: float = 0.25
    end: float = 0.75
    power: float = 0.0
    prunes_embeddings: bool = False
    seed: int = 0
    starts_sparse: bool = False


class Outcome(NamedTuple):
    """A run's validation loss in nats per token, and its costs. The bytes are one rank's."""

    loss: float
    state_bytes: int
    sent_bytes: int
    seconds: float


class Corpus(NamedTuple):
    """The tokens of a text. One part in twenty is held out, from all over the text."""

    training: torch.Tensor
    validation: torch.Tensor

    @staticmethod
    def of(path: Path | None) -> "Corpus":
        text = path.read_text(encoding="utf-8-sig") if path else king_james_bible().numpy().tobytes().decode()
        tokenizer, lines = ByteLevelBPETokenizer(), text.splitlines(keepends=True)
        tokenizer.train_from_iterator(lines, VOCABULARY, show_progress=False)
        tokens = torch.tensor([token for line in tokenizer.encode_batch(lines) for token in line.ids])
        parts = tokens[: len(tokens) // 1024 * 1024].view(-1, 1024)
        held_out = torch.arange(len(parts)) % 20 == 0
        return Corpus(parts[~held_out].flatten(), parts[held_out].view(-1, CONTEXT)[:512])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, help="a text of 1 MB or more (default: the King James Bible)")
    parser.add_argument("--steps", type=int, default=600, help="default: %(default)s")


def llama(width: int) -> LlamaForCausalLM:
    heads = 8 if width == FULL_WIDTH else 4
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 8 // 3,
        num_hidden_layers=BLOCKS,
        num_attention_heads=heads,
        head_dim=2 * round(width / heads / 2),  # Rotary embeddings need an even size.
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def shapes_only(width: int) -> LlamaForCausalLM:
    with torch.device("meta"):
        return llama(width)


def loss_cell(losses: list[float]) -> Formatted:
    """Return the mean, and half the distance between the extremes."""
    return formatted("{:.3f} ±{:.3f}", statistics.mean(losses), (max(losses) - min(losses)) / 2)


def train(recipe: Recipe, corpus: Corpus, steps: int) -> Outcome:
    """Train with AdamW, a warm-up and a linear decay. The ranks share each batch."""
    torch.manual_seed(recipe.seed)
    model, generator = use_fastest_products(llama(recipe.width)), torch.Generator().manual_seed(recipe.seed)
    pruner = None
    if recipe.starts_sparse:
        end, every = round(recipe.end * steps), max(1, steps // 30)
        pruner = st.pruning.RigL(model, recipe.sparsity, end=end, every=every, seed=recipe.seed)
    elif recipe.sparsity:
        pruner = st.pruning.Gradual(
            model,
            recipe.sparsity,
            start=round(recipe.start * steps),
            end=round(recipe.end * steps),
            every=max(1, steps // 60),
            include="*" if recipe.prunes_embeddings else None,
        )
    groups = [
        {"params": [p for p in model.parameters() if isinstance(p, st.SparseTensor) == is_packed]}
        for is_packed in (False, True)
    ]
    optimizer = torch.optim.AdamW(groups, recipe.rate, (0.9, 0.95), fused=True)
    wrapped = DistributedDataParallel(model)
    traffic, started = st.distributed.register_comm_hook(wrapped), time.perf_counter()
    for step in range(1, steps + 1):
        rate = recipe.rate * min(10 * step / steps, 1, 3 * (steps + 1 - step) / steps)
        density = 1 - pruner.metrics()["sparsity"] if pruner else 1
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = rate, rate / density**recipe.power
        batch = sample(corpus.training, ROWS, CONTEXT - 1, generator)
        batch = batch.chunk(dist.get_world_size())[dist.get_rank()]
        optimizer.zero_grad()
        wrapped(batch, labels=batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if pruner:
            pruner.step(optimizer)
    seconds = time.perf_counter() - started
    with torch.no_grad():
        losses = [model(rows, labels=rows).loss * len(rows) for rows in corpus.validation.split(64)]
    loss = float(sum(losses)) / len(corpus.validation)
    return Outcome(loss, st.summary(model, optimizer).packed_bytes, traffic.bytes_sent, seconds)


class Runs:
    """Trains recipes on one thread, and appends each outcome to a file in `--out`.

    A recipe that the file has already is not trained again, so an interrupted benchmark continues where it
    stopped, and the benchmarks share their runs. Delete the file after changing the library.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self.corpus, self.steps = Corpus.of(args.text), args.steps
        self.text_name = args.text.stem if args.text else "bible"
        self._file = args.out / f"pretraining_{self.text_name}_{args.steps}.jsonl"
        # One rank runs DDP too, so that the hook counts the bytes that it would send.
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self._file.touch()

    def outcome(self, recipe: Recipe) -> Outcome:
        for stored_recipe, stored_outcome in map(json.loads, self._file.read_text().splitlines()):
            if Recipe(**stored_recipe) == recipe:
                return Outcome(**stored_outcome)
        torch.set_num_threads(1)
        outcome = train(recipe, self.corpus, self.steps)
        print(f"{recipe}: {outcome.loss:.4f} in {outcome.seconds:.0f} s", flush=True)
        with self._file.open("a") as file:
            print(json.dumps([recipe._asdict(), outcome._asdict()]), file=file)
        return outcome

    def losses(self, recipe: Recipe) -> list[float]:
        """Return the loss for each seed."""
        return [self.outcome(recipe._replace(seed=seed)).loss for seed in SEEDS]

    def tuned(self, recipe: Recipe) -> Recipe:
        """Return the recipe with a learning rate that beats its half and its double on the first seed."""
        while True:
            near = [recipe._replace(rate=recipe.rate * factor) for factor in (1, 0.5, 2)]
            best = min(near, key=lambda one: self.outcome(one).loss)
            if best == recipe:
                return best
            recipe = best
