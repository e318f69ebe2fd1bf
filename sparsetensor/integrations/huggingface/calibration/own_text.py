"""`generate_calibration`: sampling varied text from a language model.

Each row follows a script, which is an endless sequence of parts. A part starts with fixed tokens, such as a
chat template's header and an opening word. The model continues the part until it samples an end token or
reaches the part's length limit, and then the next part starts. All rows therefore have the same length, and
need no padding.
"""

import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from tqdm.auto import tqdm
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase

from ....base.arguments import check_count
from ....pruning.wide_products import wide_products
from ..generating import check_context, end_tokens, generate_greedily
from .growing_cache import growing_cache
from .tokens import Rows, encode, render_chat, row_start

ROWS_AT_ONCE = 64
# How the user's turns begin. The model writes the rest of the request, and then the answer.
_REQUESTS = (
    *("What", "How", "Why", "Who", "Which", "Can you", "I", "My", "Please", "Hi", "Give me", "Tell me"),
    *("Explain", "Describe", "List", "Compare", "Rewrite", "Translate", "Solve", "Write a", "Create a"),
    *("Write a Python", "Write a function", "In the following code"),
)
# How a third of the documents begin, since a random token seldom leads to code, markup or formulas.
_TECHNICAL_OPENINGS = (
    *("import", "def", "class", "from", '"""', "#!/usr/bin/env", "#include <", "/**", "function", "package"),
    *("    def __init__(self", "```python\n", "SELECT", '{"', "<div", "# "),
    *("Usage:", "Let $", "The function"),
)
# After this many sampled tokens, a part ends at the next sentence end, or at twice this length.
_REQUEST_TOKENS, _ANSWER_TOKENS, _DOCUMENT_TOKENS = 32, 128, 160


def generate_calibration(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    rows: int = 32,
    context: int = 512,
    seed: int = 0,
    *,
    progress: bool = True,
) -> list[dict[str, torch.Tensor]]:
    """Sample varied text from a dense causal language model, as batches for `sparsetensor.prune`.

    If the tokenizer has a chat template, a third of the rows are conversations in which the model writes both
    sides. The other rows are documents: prose, code and markup.

    Args:
        model: the model, before it is pruned. Neither the model nor PyTorch's random state is changed.
        tokenizer: the model's tokenizer.
        rows: how many rows to sample.
        context: how many tokens each row has.
        seed: the same seed gives the same text, on the same machine.
        progress: whether to show a progress bar.

    Returns:
        One batch for each row, as `{"input_ids": tensor}` with the shape (1, context), on the CPU.

    Raises:
        ValueError: `context` exceeds the model's maximum, or the model's outputs are not finite.

    Example:
        >>> model = st.prune(model, 0.5, generate_calibration(model, tokenizer))  # doctest: +SKIP
    """
    check_count(rows, "rows", least=1)
    check_count(seed, "seed", least=0)
    chats = conversation_count(tokenizer, rows)
    sampled = sample_rows(model, tokenizer, chats, rows - chats, context, str(seed), progress=progress)
    return [{"input_ids": row[None]} for row in sampled.ids]


def conversation_count(tokenizer: PreTrainedTokenizerBase, rows: int) -> int:
    """Return how many of these calibration rows are conversations."""
    return math.ceil(rows / 3) if tokenizer.chat_template else 0


def sample_rows(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    conversations: int,
    documents: int,
    context: int,
    seed: str,
    *,
    progress: bool,
) -> Rows:
    """Sample the conversation rows, followed by the document rows. Only sampled tokens are scored."""
    check_context(model.config, context)
    scripts = [_conversation] * conversations + [_documents] * documents
    ends = end_tokens(model, tokenizer)
    writers = []
    for number, script in enumerate(scripts):
        generator = random.Random(f"{seed}/{number}")
        writers.append(_Writer(script(tokenizer, generator), generator, tokenizer.decode, ends))
    total = len(writers) * (context - 1)
    layout = "{l_bar}{bar}| {elapsed}, {remaining} left"
    with (
        tqdm(
            desc="sampling the model's own text", total=total, bar_format=layout, disable=not progress
        ) as bar,
        wide_products(model),
        growing_cache(model),
    ):
        for first in range(0, len(writers), ROWS_AT_ONCE):
            group = writers[first : first + ROWS_AT_ONCE]
            prompts = torch.tensor([[writer.write(None)] for writer in group])
            sampler = LogitsProcessorList([_Sampler(group, len(tokenizer), bar.update)])
            generate_greedily(model, prompts, context - 1, logits_processor=sampler)
    return Rows(torch.tensor([w.tokens for w in writers]), torch.tensor([w.is_sampled for w in writers]))


class _Part(NamedTuple):
    """Fixed opening tokens, and roughly how many the model may add. Sampling `end` ends the part early."""

    given: list[int]
    length: int
    end: int | None = None


def _documents(tokenizer: PreTrainedTokenizerBase, generator: random.Random) -> Iterator[_Part]:
    before, reserved = row_start(tokenizer), tokenizer.added_tokens_decoder
    while True:
        if generator.random() < 1 / 3:
            opening = encode(tokenizer, generator.choice(_TECHNICAL_OPENINGS))
        else:
            # Most vocabularies list frequent tokens first, so cubing the random number favours frequent
            # tokens.
            tokens = (int(len(tokenizer) * generator.random() ** 3) for _ in range(100))
            opening = [next((token for token in tokens if token not in reserved), 0)]
        yield _Part(before + opening, _DOCUMENT_TOKENS)
        before = encode(tokenizer, "\n\n")


def _conversation(tokenizer: PreTrainedTokenizerBase, generator: random.Random) -> Iterator[_Part]:
    # Render the template with markers as the messages, to find the text that it puts around a message.
    request, answer = {"role": "user", "content": "@request@"}, {"role": "assistant", "content": "@answer@"}
    before, _, after_request = render_chat(tokenizer, [request], is_prompt=True).partition("@request@")
    two_turns = render_chat(tokenizer, [request, answer, request], is_prompt=True)
    after_answer = two_turns.partition("@answer@")[2].partition("@request@")[0]
    request_end, answer_end = (
        next(
            (token for token in encode(tokenizer, text)[:1] if token in tokenizer.added_tokens_decoder), None
        )
        for text in (after_request, after_answer)
    )
    while True:
        yield _Part(encode(tokenizer, before + generator.choice(_REQUESTS)), _REQUEST_TOKENS, request_end)
        yield _Part(encode(tokenizer, after_request), _ANSWER_TOKENS, answer_end)
        before = after_answer


class _Writer:
    """Builds one row, token by token, from its script and the model's samples."""

    def __init__(
        self,
        script: Iterator[_Part],
        generator: random.Random,
        decode: Callable[[list[int]], object],
        ends: Collection[int],
    ) -> None:
        self._script, self._decode, self._ends = script, decode, ends
        self._part, self._position = next(script), 0
        self.generator = generator
        self.tokens: list[int] = []
        self.is_sampled: list[bool] = []

    def write(self, sampled: int | None) -> int:
        """Append and return the next token: the script's fixed token if there is one, or else `sampled`."""
        if self._position >= len(self._part.given) and self._part_is_over(sampled):
            self._part, self._position = next(part for part in self._script if part.given), 0
        given = self._part.given[self._position : self._position + 1]
        self.tokens.append(given[0] if given else sampled or 0)
        self.is_sampled.append(self.tokens[-1] == sampled if given else True)
        self._position += 1
        return self.tokens[-1]

    def _part_is_over(self, sampled: int | None) -> bool:
        written, length = self._position - len(self._part.given), self._part.length
        if sampled is None or sampled == self._part.end or sampled in self._ends or written >= 2 * length:
            return True
        return written >= length and str(self._decode(self.tokens[-1:])).endswith((".", "?", "\n"))


class _Sampler(LogitsProcessor):
    """Samples each row's next token from the full distribution, and forces `generate` to pick it."""

    def __init__(self, writers: Sequence[_Writer], vocabulary: int, advance: Callable[[int], object]) -> None:
        self._writers, self._vocabulary, self._advance = writers, vocabulary, advance

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        sums = scores[:, : self._vocabulary].softmax(-1).cumsum(-1)
        if not sums[:, -1].isfinite().all():
            raise ValueError("the model's outputs hold NaN or infinity. If it is in float16, use bfloat16")
        draws = sums.new_tensor([[writer.generator.random()] for writer in self._writers]) * sums[:, -1:]
        sampled = torch.searchsorted(sums, draws).flatten().tolist()
        tokens = [[writer.write(token)] for writer, token in zip(self._writers, sampled)]
        self._advance(len(tokens))
        return torch.full_like(scores, -torch.inf).scatter_(1, input_ids.new_tensor(tokens), 0)
