"""Turning text and conversations into rows of tokens, as a model's tokenizer would."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

Conversation = list[dict[str, str]]


class Rows(NamedTuple):
    """Rows of tokens, and whether each token counts when a model's predictions are scored."""

    ids: torch.Tensor
    is_scored: torch.Tensor

    @classmethod
    def all_scored(cls, ids: torch.Tensor) -> "Rows":
        return cls(ids, torch.ones_like(ids, dtype=torch.bool))


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Return the text's tokens, with no special ones added around them."""
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]  # type: ignore[no-any-return]


def first_tokens(tokenizer: PreTrainedTokenizerBase, text: str, count: int) -> list[int]:
    """Return up to `count` tokens from the start of the text, without tokenizing all of it."""
    length = 6 * count
    while True:
        ids = encode(tokenizer, text[:length])
        # The last tokens of a truncated text may differ from the tokens of the whole text.
        if len(ids) > count + 64 or length >= len(text):
            return ids[:count]
        length *= 4


def row_start(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the tokens that the tokenizer puts before any text, such as BOS."""
    whole, plain = tokenizer("a")["input_ids"], encode(tokenizer, "a")
    return next((whole[:n] for n in range(len(whole)) if whole[n : n + len(plain)] == plain), [])


def cut_into_rows(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], context: int) -> torch.Tensor:
    """Split the tokens into full rows of `context` tokens. Each row begins with `row_start`, such as BOS."""
    start = row_start(tokenizer)[: context - 1]
    rows: list[list[int]] = []
    position = 0
    while True:
        if list(ids[position : position + len(start)]) == start:  # A chat template has put it there already.
            position += len(start)
        end = position + context - len(start)
        row = [*start, *ids[position:end]]
        if len(row) < context:
            return torch.tensor(rows, dtype=torch.int64).view(-1, context)
        rows.append(row)
        position = end


def render_chat(
    tokenizer: PreTrainedTokenizerBase, conversation: Conversation, *, is_prompt: bool = False
) -> str:
    """Return the conversation as the chat template writes it, or as paragraphs if there is no template."""
    if not tokenizer.chat_template:
        return "".join(f"{message['content']}\n\n" for message in conversation)
    try:
        return str(
            tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=is_prompt)
        )
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the model's chat template refuses a conversation: {error}") from None
