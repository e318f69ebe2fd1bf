"""Comparing a pruned causal language model with the dense one: accuracy, replies, size and speed."""

import inspect
import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...model.summary import summary
from ...pruning.model_state import evaluating
from ...pruning.wide_products import wide_products
from .calibration.own_text import sample_rows
from .calibration.tokens import Rows, encode, render_chat, row_start
from .generating import end_tokens, generate_greedily, longest_context

_PROMPT_TOKENS, _TIMED_TOKENS, _ROUNDS = 8, 32, 3
# Logits are converted to float32 for this many tokens at a time, since a vocabulary can be large.
_TOKENS_AT_ONCE = 32
# Up to this many logits are always computed in a single forward pass.
_FEW_LOGITS = 2**25


@dataclass(frozen=True)
class Accuracy:
    """How well the pruned model predicts a text, compared with the dense model.

    Attributes:
        tokens: how many tokens were predicted.
        kl_divergence: the mean of KL(dense || pruned) over those predictions, in nats.
        top1_agreement: the fraction of predictions in which both models rank the same token first.
    """

    tokens: int
    dense_perplexity: float
    pruned_perplexity: float
    kl_divergence: float
    top1_agreement: float


@dataclass(frozen=True)
class Reply:
    """The greedy replies of both models to a prompt."""

    prompt: str
    dense: str
    pruned: str


@dataclass(frozen=True)
class Report:
    """The whole comparison. `weight_bytes` and `tokens_per_second` have the keys "dense" and "pruned"."""

    texts: dict[str, Accuracy]
    replies: list[Reply]
    weight_bytes: dict[str, int]
    tokens_per_second: dict[str, float]


def compare(
    dense: PreTrainedModel,
    pruned: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    texts: Mapping[str, Rows],
    prompts: Sequence[str],
) -> Report:
    """Measure both models on each of the named texts, and let them answer the prompts."""
    models = {"dense": dense, "pruned": pruned}
    measuring = tqdm(texts.items(), desc="measuring", unit="text", leave=False)
    accuracies = {name: accuracy(dense, pruned, rows) for name, rows in measuring}
    replies = [Reply(p, reply(dense, tokenizer, p), reply(pruned, tokenizer, p)) for p in prompts]
    sizes = {name: summary(model).packed_bytes for name, model in models.items()}
    return Report(accuracies, replies, sizes, tokens_per_second(models, next(iter(texts.values())).ids[0]))


def held_out_text(
    dense: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, rows: int, context: int
) -> dict[str, Rows]:
    """Generate `rows` rows of each kind of text with the dense model, from a seed calibration never uses."""
    chats = rows if tokenizer.chat_template else 0
    ids, is_scored = sample_rows(dense, tokenizer, chats, rows, context, "held out", progress=True)
    kinds = {"the model's conversations": slice(chats), "the model's documents": slice(chats, None)}
    return {
        name: Rows(ids[part], is_scored[part]) for name, part in kinds.items() if is_scored[part, 1:].any()
    }


def logits_of(model: PreTrainedModel, row: torch.Tensor, first: int = 0) -> torch.Tensor:
    """Return the model's logits after each token of a row, from the position `first` on."""
    count = len(row) - first
    options = (
        {"logits_to_keep": count} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    )
    with evaluating(model), wide_products(model):
        return model(input_ids=row[None].to(model.device), use_cache=False, **options).logits[0, -count:]  # type: ignore[no-any-return]


def _logits_in_parts(
    models: Sequence[PreTrainedModel], rows: Rows
) -> Iterator[tuple[list[torch.Tensor], torch.Tensor]]:
    """Yield each model's logits for a few scored tokens at a time, with those tokens.

    If a row's logits would take much memory relative to the model, the row is run several times, and each
    pass computes the logits of only some positions.
    """
    vocabulary = len(models[0].get_input_embeddings().weight)
    length = max(_TOKENS_AT_ONCE, max(_FEW_LOGITS, models[0].num_parameters() // 4) // vocabulary)
    for row, is_scored in zip(*rows):
        for first in range(0, len(row) - 1, length):
            end = min(first + length, len(row) - 1)
            logits = [logits_of(model, row[:end], first) for model in models]
            for positions in is_scored[first + 1 : end + 1].nonzero().flatten().split(_TOKENS_AT_ONCE):
                yield (
                    [one[positions].float() for one in logits],
                    row[first + 1 + positions].to(logits[0].device),
                )
            del logits


def accuracy(dense: PreTrainedModel, pruned: PreTrainedModel, rows: Rows) -> Accuracy:
    """Compare the two models' next-token predictions on the scored tokens. A row's first token is skipped."""
    sums, count = torch.zeros(4, dtype=torch.float64), 0
    for logits, targets in _logits_in_parts([dense, pruned], rows):
        dense_log_probs, pruned_log_probs = (one.log_softmax(-1) for one in logits)
        losses = [F.nll_loss(one, targets, reduction="sum") for one in (dense_log_probs, pruned_log_probs)]
        # A token that the dense model rules out adds nothing to the divergence.
        divergence = (
            (dense_log_probs.exp() * (dense_log_probs - pruned_log_probs))
            .where(dense_log_probs != -math.inf, 0)
            .sum()
        )
        agreement = (dense_log_probs.argmax(-1) == pruned_log_probs.argmax(-1)).sum()
        sums += torch.stack([*losses, divergence, agreement]).cpu()
        count += len(targets)
    means = sums / count
    return Accuracy(count, *means[:2].exp().tolist(), *means[2:].tolist())


def perplexity(model: PreTrainedModel, rows: torch.Tensor) -> float:
    """Return the model's perplexity on all tokens of the rows, except the first token of each row."""
    parts = _logits_in_parts([model], Rows.all_scored(rows.cpu()))
    losses = [F.cross_entropy(logits, targets, reduction="none") for (logits,), targets in parts]
    return torch.cat(losses).double().mean().exp().item()


def reply(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str, tokens: int = 48) -> str:
    """Return the start of the model's greedy reply. A model without a chat template continues the prompt."""
    if tokenizer.chat_template:
        ids = encode(tokenizer, render_chat(tokenizer, [{"role": "user", "content": prompt}], is_prompt=True))
    else:
        ids = row_start(tokenizer) + encode(tokenizer, prompt)
    # Some models number their positions from 2.
    most = longest_context(model.config) - 2
    ends = end_tokens(model, tokenizer)
    count = min(tokens, most // 2)
    stopping = {"eos_token_id": ends, "pad_token_id": ends[0]} if ends else {}
    with wide_products(model):
        answer = generate_greedily(model, torch.tensor([ids[count - most :]]), count, **stopping)[0].tolist()
    return str(tokenizer.decode([token for token in answer if token not in ends])).strip()


def tokens_per_second(models: Mapping[str, PreTrainedModel], row: torch.Tensor) -> dict[str, float]:
    """Return each model's generation speed at batch size 1, as the median of a few rounds.

    The start of `row` is the prompt. The models take turns, so that a change in the machine's load slows them
    alike.
    """
    prompt = row[None, : min(_PROMPT_TOKENS, len(row) // 2)]
    count = min(_TIMED_TOKENS, len(row) - prompt.shape[1])
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(1 + _ROUNDS):  # The first round compiles kernels.
        for name, model in models.items():
            started = time.perf_counter()
            generate_greedily(model, prompt, count)
            seconds[name].append(time.perf_counter() - started)
    return {name: count / statistics.median(times[1:]) for name, times in seconds.items()}
