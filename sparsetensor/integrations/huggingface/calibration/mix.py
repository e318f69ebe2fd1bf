"""The mix of the user's text and the model's own text, on which `sparsetensor prune` calibrates."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from ....base import text
from .own_text import conversation_count
from .user_text import TextReader, interleave

# Consecutive rows are about one topic, so up to this many times more rows are read, and evenly spaced ones
# are used.
_SPREAD = 8


class Mix(NamedTuple):
    """The rows to calibrate on.

    Attributes:
        given: the calibration rows from each of the user's sources.
        held_out: the unused rows that come after the calibration rows, for each source that has any.
        own: the number of rows for the model to generate.
    """

    given: dict[str, torch.Tensor]
    held_out: dict[str, torch.Tensor]
    own: int

    def describe(self, tokenizer: PreTrainedTokenizerBase) -> str:
        conversations = conversation_count(tokenizer, self.own)
        counts = {f"from {text.printable(source)}": len(rows) for source, rows in self.given.items()}
        counts["of the model's own conversations"] = conversations
        counts["of the model's own documents"] = self.own - conversations
        return ", ".join(f"{count} {what}" for what, count in counts.items() if count)


def read_mix(reader: TextReader, sources: Sequence[str], rows: int, own_share: float, held_out: int) -> Mix:
    """Divide the rows between the model and the sources. If a source is short, the others fill the gap.

    Raises:
        ValueError: a source is unusable, or there is too little text and `own_share` is 0.
    """
    sources = list(dict.fromkeys(sources))
    if len(sources) > rows:
        raise ValueError(f"each --text needs a row, so --rows must be at least {len(sources)}")
    wanted = max(len(sources), rows - round(own_share * rows))
    read = {source: reader.rows(source, _SPREAD * wanted + held_out) for source in sources}
    counts = Counter(interleave([source] * len(ids) for source, ids in read.items())[:wanted])
    if not own_share and counts.total() < rows:
        raise ValueError(
            f"the text fills {counts.total():,} of the {rows:,} rows. Give more with --text, or lower "
            "--rows, or leave --own-text out, so that the model writes the rest"
        )
    mix = Mix({}, {}, rows - counts.total())
    for source, ids in read.items():
        step = max(1, min(_SPREAD, (len(ids) - held_out) // counts[source]))
        mix.given[source] = ids[::step][: counts[source]]
        if len(rest := ids[step * counts[source] :][:held_out]):
            mix.held_out[source] = rest
    return mix
