"""The rows on which `sparsetensor distill` trains: the teacher's own text, mixed with the user's."""

import argparse
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from ..distillation.ranks import Ranks
from ..files import packed, sources
from ..files.contents import contents_of
from ..integrations.huggingface.calibration.own_text import ROWS_AT_ONCE, conversation_count, sample_rows
from ..integrations.huggingface.calibration.user_text import TextReader
from ..integrations.huggingface.language_models import LanguageModel
from ..pruning.wide_products import wide_products
from .language_options import print_status

# With `--minutes`, the teacher writes as much text as the remaining time can train on once, since a second
# pass gains almost nothing. A training step takes about as long as this many forward passes of the teacher.
_FORWARD_PASSES_PER_STEP = 4
_MOST_TIME_FOR_TEXT = 0.75
# A forward pass is timed on at most this many rows, since it holds all their logits.
_TIMED_ROWS = 8
# The first group of rows that the teacher generates is small, and shows how fast it is.
_FIRST_ROWS = 4
# With `--minutes` and `--own-text 0`, the user's text is read up to this many tokens for each minute,
# as if the run had at least 16 minutes.
_TOKENS_PER_MINUTE = {"cpu": 2**16, "gpu": 2**20}
# The text is tokenized in memory, on every rank.
_MOST_TOKENS_READ = 2**26
# How many rows are held out from the whole mix to judge the student, and from each `--text` for the report.
_HELD_OUT_ROWS, _REPORT_ROWS = 8, 4


class _Seconds(NamedTuple):
    """The time that the run has used, and how long one rank takes to generate a row and to train on it."""

    used: float = 0.0
    generating: float = 0.0
    training: float = 0.0


class TrainingText:
    """The text of one run. The constructor reads the start of each source, so that a bad one fails early.

    Args:
        options: the command's options.
        teacher: the model whose tokenizer is used.
        context: how many tokens a row has.
        ranks: the ranks, which all generate text.
        path: the file in which the generated rows are saved.
        started: when the command began, by `time.monotonic`.

    Attributes:
        report_texts: the rows for the final report, by name. They are never trained on.
    """

    def __init__(
        self,
        options: argparse.Namespace,
        teacher: LanguageModel,
        context: int,
        ranks: Ranks,
        path: Path,
        started: float,
    ) -> None:
        self._options, self._teacher, self._context = options, teacher, context
        self._ranks, self._path, self._started = ranks, path, started
        self._kind = "cpu" if options.device == "cpu" else "gpu"
        self._batch_size = options.batch_size or self._ranks.count * (1 if self._kind == "cpu" else 8)
        if self._batch_size < self._ranks.count:
            raise ValueError(f"--batch-size must be at least {self._ranks.count}, the number of ranks")
        self._reader = reader = TextReader(teacher.tokenizer, self._context, options.column)
        # The report's rows come first in each source, so that they do not depend on the length of the run.
        starts = {source: reader.rows(source, 4 * _REPORT_ROWS) for source in options.text}
        self._reserved = {source: rows[: len(rows) // 4] for source, rows in starts.items()}
        self.report_texts = {
            source: reader.rows(source, 4 * _REPORT_ROWS) for source in options.eval_text
        } or {f"{source}, held out": rows for source, rows in self._reserved.items() if len(rows)}

    def batches(
        self, teacher: PreTrainedModel
    ) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor], float]:
        """Return the held-out batches, the training batches, and the seconds that the run has used."""
        own, seconds = self._own_text(teacher)
        rows = self._mixed(own)
        self._teacher.check_embeds(teacher, int(rows.max()))
        count = max(1, min(_HELD_OUT_ROWS, len(rows) // 4))
        return rows[:count].split(self._batch_size), rows[count:].split(self._batch_size), seconds

    def _own_text(self, teacher: PreTrainedModel) -> tuple[torch.Tensor, float]:
        """Let the teacher write rows, saving them every minute. Return them, and the seconds used."""
        path, tokenizer, ranks = self._path, self._teacher.tokenizer, self._ranks
        rows, seconds = torch.zeros(0, self._context, dtype=torch.int64), _Seconds()
        if stored := ranks.from_first(sources.read_all(path) if ranks.rank == 0 and path.exists() else None):
            rows, seconds = stored["rows"].long(), _Seconds(*stored["seconds"].tolist())

        def save() -> None:
            if ranks.rank == 0:
                times = torch.tensor(seconds, dtype=torch.float64)
                packed.write(path, contents_of({"rows": rows.int(), "seconds": times}))

        earlier = seconds.used
        while (count := self._rows_to_generate(len(rows), seconds)) > 0:
            self._say(f"the teacher has written {rows.numel():,} tokens so far")
            began, chats, minute = time.monotonic(), conversation_count(tokenizer, count), seconds.used // 60
            seed = f"distill/{self._options.seed}/{len(rows)}/{ranks.rank}"
            new = sample_rows(
                teacher, tokenizer, chats, count - chats, self._context, seed, progress=not ranks.rank
            )
            generating = (time.monotonic() - began) / count
            training = min(self._training_time(teacher, new.ids), seconds.training or math.inf)
            rows = torch.cat([rows, *ranks.from_each(new.ids)])
            used = earlier + time.monotonic() - self._started
            seconds = _Seconds(*ranks.maximum([used, generating, training]))
            if seconds.used // 60 > minute:
                save()
        save()
        return rows, seconds.used

    def _training_time(self, teacher: PreTrainedModel, rows: torch.Tensor) -> float:
        """Estimate the seconds that training takes for each row."""
        batch, began = rows[: min(_TIMED_ROWS, self._batch_size // self._ranks.count)], time.monotonic()
        with torch.no_grad(), wide_products(teacher):
            teacher(batch.to(teacher.device), use_cache=False).logits[0, 0, 0].item()  # This waits for a GPU.
        return _FORWARD_PASSES_PER_STEP * (time.monotonic() - began) / len(batch)

    def _rows_to_generate(self, have: int, seconds: _Seconds) -> int:
        """Return how many rows each rank generates next."""
        options, ranks = self._options, self._ranks.count
        share = options.own_text if options.text else 1
        if options.tokens:
            wanted = share * (options.tokens / self._context + _HELD_OUT_ROWS)
            return min(ROWS_AT_ONCE, math.ceil((wanted - have) / ranks))
        if not share or not have:
            return max(_FIRST_ROWS, self._batch_size // ranks) if share else 0
        # Each generated row brings its share of the user's rows with it.
        limit, training = 60 * options.minutes, seconds.training / share
        count = min(
            (limit - seconds.used - training * have / ranks) / (seconds.generating + training),
            (_MOST_TIME_FOR_TEXT * limit - seconds.used) / seconds.generating,
            ROWS_AT_ONCE,
        )
        return int(count) if count >= _FIRST_ROWS else 0

    def _mixed(self, own: torch.Tensor) -> torch.Tensor:
        """Return the teacher's rows and the user's, shuffled."""
        options = self._options
        if options.own_text:
            # If a short run has left the teacher little time, the user's text fills in.
            wanted = max(len(own) * (1 - options.own_text) / options.own_text, ROWS_AT_ONCE - len(own))
        else:
            tokens = (
                options.tokens
                or max(options.minutes, 16) * _TOKENS_PER_MINUTE[self._kind] * self._ranks.count
            )
            wanted = tokens / self._context + _HELD_OUT_ROWS
        each = math.ceil(min(wanted, _MOST_TOKENS_READ / self._context) / max(1, len(self._reserved)))
        parts = {
            f"from {source}": self._reader.rows(source, len(reserved) + each)[len(reserved) :]
            for source, reserved in self._reserved.items()
        } | {"that the teacher wrote": own}
        if len(rows := torch.cat(list(parts.values()))) < 2:
            raise ValueError(
                "the text fills only one row, and distill needs two: give more, or a shorter --context"
            )
        counts = ", ".join(f"{len(part):,} {what}" for what, part in parts.items() if len(part))
        self._say(f"training on rows of {self._context} tokens, {self._batch_size} in each step: {counts}")
        return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(options.seed))]

    def _say(self, message: str) -> None:
        if self._ranks.rank == 0:
            print_status(message)
