"""The steps of `sparsetensor distill`. Importing this module needs transformers."""

import argparse
import time
from pathlib import Path

import torch

from ..distillation import distill
from ..distillation.ranks import Ranks
from ..distillation.stages import Stages
from ..files import configs, folders
from ..integrations.huggingface.language_models import LanguageModel
from ..integrations.huggingface.source_folder import SourceFolder
from ..model.summary import summary
from ..pruning.sparsities import parse_sparsity
from . import delivery
from .destination import Destination, run_settings
from .language_options import print_status
from .training_text import TrainingText

# These options affect the result, so an interrupted run continues only if they are unchanged. The
# checkpoint guards --lr and --batch-size, so that changing them does not cost the generated text.
_RESULT_OPTIONS = ("minutes", "tokens", "sparsity", "own_text", "column", "seed", "teacher")
# Beside the result, the disk holds two checkpoints while one replaces the other. Each has two copies of the
# trained weights, and AdamW's two moments.
_COPIES_ON_DISK = 8


class DistillationRun:
    """One run of the command. The constructor validates everything that does not need the loaded models.

    Under torchrun, all ranks generate text and train. Only rank 0 writes, and the others must see its files.
    """

    def __init__(self, options: argparse.Namespace, destination: Destination) -> None:
        started = time.monotonic()
        self._options, self._destination = options, destination
        self._ranks = Ranks(torch.device(options.device))
        self._teacher = teacher = LanguageModel(options.teacher)
        self._student = student = LanguageModel(options.model, teacher.tokenizer)
        if options.sparsity is None and not folders.is_packed(Path(options.model)):
            raise ValueError(
                f"{options.model!r} is not a packed folder: run sparsetensor prune first, or give a "
                "--sparsity"
            )
        if student.vocabulary_size != teacher.vocabulary_size:
            raise ValueError(
                f"the vocabularies of {student.name!r} and of its teacher {teacher.name!r} differ"
            )
        self._context = min(model.context(options.context) for model in (teacher, student))
        self._text = TrainingText(options, teacher, self._context, self._ranks, destination.own_text, started)
        self._source = SourceFolder(student, destination.folder)
        destination.check([*self._source.copied, Path(configs.GENERATION_CONFIG)])
        self._settings = run_settings(options, _RESULT_OPTIONS, self._context, self._source.digest())
        destination.check_same_run(self._settings)

    def run(self) -> None:
        destination = self._destination
        if not destination.has_result:
            try:
                trial = self._train_and_write()
            except KeyboardInterrupt:
                if self._ranks.rank == 0 and destination.own_text.exists():
                    print_status("interrupted: the same command continues from here")
                raise
            if trial is not None:
                delivery.check_draft(self._student, destination.draft, *trial)
                destination.accept_draft()
        if self._ranks.rank == 0:
            delivery.finish_and_report(
                destination,
                self._source,
                self._teacher,
                self._text.report_texts,
                context=self._context,
                device=self._options.device,
            )

    def _train_and_write(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Train the student. On rank 0, write it, and return what `delivery.check_draft` needs."""
        options, destination = self._options, self._destination
        student, teacher = (
            self._student.load(self._source.path).to(options.device),
            self._teacher.load().to(options.device),
        )
        if options.sparsity is not None:  # A sparsity that cannot be reached is refused before any work.
            batch = {"input_ids": torch.arange(delivery.TRIAL_TOKENS)[None, : self._context]}
            Stages(student, parse_sparsity(options.sparsity), [batch], None, None).sparsities()
        if self._ranks.rank == 0:
            whole, frozen = (summary(part).packed_bytes for part in (student, student.get_input_embeddings()))
            destination.begin(self._settings, whole + _COPIES_ON_DISK * (whole - frozen))
        held_out, training, seconds = self._text.batches(teacher)
        stored_dtype = student.dtype
        distill(
            student.float() if stored_dtype is torch.float16 else student,
            teacher,
            [{"input_ids": batch} for batch in training],
            sparsity=options.sparsity,
            epochs=options.tokens and options.tokens / sum(batch.numel() for batch in training),
            minutes=options.minutes and max(options.minutes - seconds / 60, options.minutes / 10),
            lr=options.lr,
            held_out=[{"input_ids": batch} for batch in held_out],
            checkpoint=destination.work / "checkpoint.pt",
        )
        if self._ranks.rank:
            return None
        model = student.half() if stored_dtype is torch.float16 else student
        return delivery.write_draft(model, self._source, destination.draft, held_out[0][0])
