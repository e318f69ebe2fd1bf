"""Finding the text or the conversation in a data set's records."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ....base import text
from .tokens import Conversation

Record = Mapping[str, Any]
Document = str | Conversation

_CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
# The columns of a request and of its answer. The first pair is Alpaca's, which may also have an "input".
_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
)
_TEXT_COLUMNS = ("text", "content")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}


def document_reader(sample: Sequence[Record], columns: Sequence[str]) -> Callable[[Record], Document]:
    """Return a function that extracts the document from each record of a data set.

    Args:
        sample: the first records of a data set.
        columns: the column names that the user has given. If there are any, the data set must have one of
            them.

    Raises:
        ValueError: it is not clear which column holds the text.
    """
    names = list(dict.fromkeys(name for record in sample for name in record))
    known = {name.strip().lower(): name for name in names}
    if columns:
        found = [name for name in columns if name in names][:1]
    elif not (found := [known[name] for name in _CONVERSATION_COLUMNS if name in known]):
        for request, answer in _PAIRS:
            if request in known and answer in known:
                request_columns = [known[name] for name in (request, "input", "context") if name in known]
                return partial(_read_exchange, request_columns, known[answer])
        strings = [name for name in names if any(isinstance(record.get(name), str) for record in sample)]
        found = [known[name] for name in _TEXT_COLUMNS if name in known] or strings
    if len(found) != 1:
        lacks = f", and not {text.some_names(list(columns))}" if columns else ""
        raise ValueError(
            f"it has the columns {text.some_names(names, 30)}{lacks}. Name the one that holds the text with "
            "--column, once for each name that your files use"
        )
    return partial(_read_cell, found[0])


def _read_cell(column: str, record: Record) -> Document:
    value = record.get(column) or ""
    if isinstance(value, str) and value.startswith("[") and column.strip().lower() in _CONVERSATION_COLUMNS:
        value = json.loads(value)  # A CSV file can hold a list only as text.
    return value if isinstance(value, str) else _conversation(value)


def _read_exchange(request_columns: Sequence[str], answer_column: str, record: Record) -> Conversation:
    request, answer = (
        [record[name] for name in request_columns if record.get(name)],
        record.get(answer_column),
    )
    if request and isinstance(request[0], list):  # Both columns hold messages.
        return _conversation(request[0]) + _conversation(answer or [])
    if not request:
        return []
    return [
        {"role": "user", "content": "\n\n".join(map(_content, request))},
        {"role": "assistant", "content": _content(answer)},
    ]


def _conversation(turns: object) -> Conversation:
    """Convert messages in OpenAI's or ShareGPT's format to OpenAI's format."""
    try:
        return [
            {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": _content(turn["value"])}
            if "from" in turn
            else {"role": turn["role"], "content": _content(turn.get("content"))}
            for turn in turns  # type: ignore[attr-defined]
        ]
    except (TypeError, KeyError, AttributeError):
        raise ValueError(
            "a cell holds neither text nor a list of messages with 'role' and 'content', or with 'from' and "
            f"'value': {turns!r:.80}"
        ) from None


def _content(value: object) -> str:
    """Return a message's text, which may be split into parts, with images among them."""
    if isinstance(value, list):
        return "".join(map(_content, value))
    if isinstance(value, Mapping):
        return _content(value.get("text"))
    return "" if value is None else str(value)
