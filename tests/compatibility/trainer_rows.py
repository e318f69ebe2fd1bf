"""What transformers, TRL and Lightning do to a parameter in one process."""

import copy
import tempfile
from functools import partial

import torch

import sparsetensor as st
from tests.reference import assert_close, assert_same_state, masks_of, twins

from .row import DENSIFY_FIRST, Row, Verdict

_ARGUMENTS = {"max_steps": 3, "learning_rate": 0.01, "use_cpu": True, "bf16": False, "disable_tqdm": True}


def on_language_models(convert, model, reference, row):
    """Check `convert(model, folder)` on a model with a tied head, and on one without."""
    from tests.integrations.language_models import NAMES, language_model, logits

    for name in NAMES:
        model, reference = twins(language_model(name).cpu())
        masks = list(masks_of(model).values())
        with tempfile.TemporaryDirectory() as folder:
            with row.attempt(model):
                ours = convert(model, folder)
            if row.verdict is Verdict.REFUSED:
                ours = convert(st.densify(model), folder)
            elif row.verdict is Verdict.DENSE:
                assert not masks_of(ours) and list(masks_of(st.sparsify(ours)).values()) == masks
            else:
                assert list(masks_of(ours).values()) == masks
            assert_close(logits(ours).float(), logits(convert(reference.model, folder)).float(), ulps=64)


def resized(model, folder):
    torch.manual_seed(0)
    model.resize_token_embeddings(60, mean_resizing=False)
    return model


def through_a_folder(model, folder):
    model.save_pretrained(folder, max_shard_size="10KB")
    return copy.deepcopy(type(model).from_pretrained(folder))


def from_a_state_dict(model, folder):
    return type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())


def by_trainer(model, folder, **options):
    from transformers import Trainer, TrainingArguments

    from tests.integrations.language_models import DATA

    Trainer(model, TrainingArguments(folder, **_ARGUMENTS, **options), train_dataset=DATA).train()
    return model


def _tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    numbers = Tokenizer(models.WordLevel({str(number): number for number in range(50)}, "0"))
    numbers.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=numbers, pad_token="0", bos_token="1", eos_token="2")


def by_sft(model, folder, *, lora=False):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    from tests.integrations.language_models import TOKENS

    torch.manual_seed(0)
    trainer = SFTTrainer(
        model,
        SFTConfig(folder, **_ARGUMENTS),
        train_dataset=Dataset.from_dict({"input_ids": TOKENS.tolist()}),
        processing_class=_tokenizer(),
        peft_config=LoraConfig() if lora else None,
    )
    trainer.train()
    return trainer.model


def by_dpo(model, folder):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    pairs = Dataset.from_dict({"prompt": ["3 4 "] * 8, "chosen": ["5 6"] * 8, "rejected": ["7 8"] * 8})
    config = DPOConfig(folder, **_ARGUMENTS, sync_ref_model=True, ref_model_sync_steps=1)
    DPOTrainer(
        model, copy.deepcopy(model), config, train_dataset=pairs, processing_class=_tokenizer()
    ).train()
    return model


def under_lightning(make_options, model, reference, row):
    from tests.integrations.test_lightning import LOADER, Module, fit

    module, reference = twins(Module().float())
    masks, (batch, *_) = masks_of(module), LOADER
    with tempfile.TemporaryDirectory() as folder:
        for one in (module, reference.model):
            fit(one, folder, 3, logger=False, enable_progress_bar=False, **make_options())
    assert masks_of(module) == masks
    assert_close(module.net(batch), reference.model.net(batch), ulps=64)


def _averaging(name, **options):
    import lightning

    return {"callbacks": getattr(lightning.pytorch.callbacks, name)(**options)}


def write_in_training_step(model, reference, row):
    from tests.integrations.test_lightning import Module, fit

    class Writing(Module):
        def training_step(self, batch):
            self.net.mix.weight.add_(1)

    module = Writing(0.1)
    module.net.mix.requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder, row.attempt(module):
        fit(module, folder, 1)


def load_from_checkpoint(model, reference, row):
    from sparsetensor.integrations.lightning import PruningCallback
    from tests.integrations.test_lightning import Module, fit

    module = Module()
    pruning = PruningCallback(st.pruning.Gradual(module, 0.8, end=2, every=1))
    with tempfile.TemporaryDirectory() as folder:
        path = fit(module, folder, 1, callbacks=pruning).checkpoint_callback.best_model_path
        loaded = Module.load_from_checkpoint(path, "cpu")
    assert masks_of(module) and not masks_of(loaded)
    assert_same_state(st.sparsify(loaded), module)


def _converts(convert, **options):
    return partial(on_language_models, partial(convert, **options))


_PACK_AGAIN = "Call `sparsify(model)` before training on: it finds the masks from the zeros"
ROWS = [
    Row("transformers", "`resize_token_embeddings`", _converts(resized), *DENSIFY_FIRST),
    Row(
        "transformers",
        "its own `save_pretrained` after `sparsify`, then its own `from_pretrained`",
        _converts(through_a_folder),
        Verdict.DENSE,
        note=_PACK_AGAIN,
    ),
    Row("transformers", "`from_pretrained` with a packed `state_dict`", _converts(from_a_state_dict)),
    Row(
        "transformers",
        "`Trainer` with Adafactor and NEFTune",
        _converts(by_trainer, optim="adafactor", neftune_noise_alpha=1.0),
    ),
    Row("TRL", "`SFTTrainer`", _converts(by_sft), needs="trl"),
    Row("TRL", "`SFTTrainer` with LoRA", _converts(by_sft, lora=True), needs="trl"),
    Row("TRL", "`DPOTrainer`, with a reference model that follows", _converts(by_dpo), needs="trl"),
    Row(
        "Lightning",
        "`StochasticWeightAveraging`",
        partial(
            under_lightning, partial(_averaging, "StochasticWeightAveraging", swa_lrs=0.01, swa_epoch_start=1)
        ),
    ),
    Row("Lightning", "`WeightAveraging`", partial(under_lightning, partial(_averaging, "WeightAveraging"))),
    Row("Lightning", '`precision="64-true"`', partial(under_lightning, partial(dict, precision="64-true"))),
    Row(
        "Lightning",
        "a lossy write to a frozen weight in `training_step`",
        write_in_training_step,
        *DENSIFY_FIRST,
    ),
    Row(
        "Lightning",
        "`load_from_checkpoint`, where `sparsify` or the pruner is outside the module's `__init__`",
        load_from_checkpoint,
        Verdict.DENSE,
        note=_PACK_AGAIN,
    ),
]
