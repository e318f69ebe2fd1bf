"""The steps of `sparsetensor prune`. Importing this module needs transformers."""

import argparse
from pathlib import Path

import torch
from transformers import PreTrainedModel

from ..files import configs, folders, packed, sources
from ..files.contents import contents_of
from ..integrations.huggingface.calibration.mix import read_mix
from ..integrations.huggingface.calibration.own_text import generate_calibration
from ..integrations.huggingface.calibration.user_text import TextReader
from ..integrations.huggingface.language_models import LanguageModel
from ..integrations.huggingface.source_folder import SourceFolder
from ..pruning.blockwise.entry import PruneOptions
from ..pruning.sparsities import NOfM, parse_sparsity
from . import delivery
from .destination import Destination, run_settings
from .language_options import print_status

# These options affect the result, so an interrupted run continues only if they are unchanged.
_RESULT_OPTIONS = (
    "sparsity",
    "own_text",
    "rows",
    "seed",
    "column",
    "method",
    "tune",
    "budget",
    "include",
    "exclude",
    "dtype",
)
# Room for the files' headers, the config and the run's settings.
_SPARE_BYTES = 2**22


class PruningRun:
    """One run of the command. The constructor validates everything that does not need the loaded model."""

    def __init__(self, options: argparse.Namespace, job: PruneOptions, destination: Destination) -> None:
        self._options, self._job, self._destination = options, job, destination
        self._model_device = "cpu" if options.offload else options.device
        if folders.is_packed(Path(options.model)):
            raise ValueError(f"{options.model!r} is packed already: prune the dense model that it came from")
        self._dense = dense = LanguageModel(options.model)
        if getattr(dense.config, "quantization_config", None):
            raise ValueError(
                f"{options.model!r} is quantized or packed: prune the dense model that it came from"
            )
        self._context = dense.context(options.context)
        reader = TextReader(dense.tokenizer, self._context, options.column)
        self._mix = read_mix(reader, options.text, options.rows, options.own_text, options.eval_rows)
        self._report_texts = {
            source: reader.rows(source, options.eval_rows) for source in options.eval_text
        } or {f"{source}, held out": rows for source, rows in self._mix.held_out.items()}
        self._source = SourceFolder(dense, destination.folder)
        destination.check([*self._source.copied, Path(configs.GENERATION_CONFIG)])
        self._settings = run_settings(options, _RESULT_OPTIONS, self._context, self._source.digest())
        destination.check_same_run(self._settings)

    def run(self) -> None:
        if not self._destination.has_result:
            try:
                delivery.check_draft(self._dense, self._destination.draft, *self._write_draft())
            except KeyboardInterrupt:
                if self._destination.work.exists():
                    print_status("interrupted: the same command continues from the last finished block")
                raise
            self._destination.accept_draft()
        delivery.finish_and_report(
            self._destination,
            self._source,
            self._dense,
            self._report_texts,
            context=self._context,
            device=self._model_device,
        )

    def _write_draft(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Prune the model and write it. Return a few tokens, and the pruned model's logits for them."""
        model = self._dense.load(self._source.path, dtype=self._options.dtype).to(self._model_device)
        self._destination.begin(self._settings, self._dry_run(model))
        print_status(
            f"calibrating on {self._options.rows} rows of {self._context} tokens: "
            + self._mix.describe(self._dense.tokenizer)
        )
        rows = self._calibration_rows(model)
        journal = self._destination.journal
        if len(journal):
            print_status(f"continuing an interrupted run, which has finished {len(journal)} of the blocks")
        self._job.run(model, [rows], journal)
        return delivery.write_draft(model, self._source, self._destination.draft, rows[0])

    def _dry_run(self, model: PreTrainedModel) -> int:
        """Try sampling and layer selection, so that errors come early. Return the bytes to be written."""
        for rows in self._mix.given.values():
            self._dense.check_embeds(model, int(rows.max()))
        try:
            (batch,) = generate_calibration(
                model, self._dense.tokenizer, 1, min(delivery.TRIAL_TOKENS, self._context), progress=False
            )
            weights = self._job.weights_to_prune(
                model, [batch["input_ids"].repeat(1, self._context)[:, : self._context]]
            )
        except (ValueError, OSError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ValueError(
                f"{type(model).__name__} does not run on {self._context} tokens of text alone, in "
                f"{model.dtype} on {self._model_device}: {error!r}. Try a shorter --context, or another "
                "--dtype"
            ) from None
        sparsity = parse_sparsity(self._options.sparsity)
        density = sparsity.n / sparsity.m if isinstance(sparsity, NOfM) else 1 - sparsity
        result, blocks = self._source.bytes_to_write(model, weights, density)
        return result + blocks + 8 * self._options.rows * self._context + _SPARE_BYTES

    def _calibration_rows(self, model: PreTrainedModel) -> torch.Tensor:
        """Return the calibration rows that an interrupted run saved, or else create and save them."""
        path = self._destination.work / "rows.safetensors"
        if not path.exists():
            rows = list(self._mix.given.values())
            if self._mix.own:
                own = generate_calibration(
                    model, self._dense.tokenizer, self._mix.own, self._context, self._options.seed
                )
                rows += [batch["input_ids"] for batch in own]
            packed.write(path, contents_of({"rows": torch.cat(rows)}))
        return sources.read_all(path)["rows"]
