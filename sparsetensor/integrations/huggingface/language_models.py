"""Loading a causal language model and its tokenizer for `prune` and `eval`, with clear errors."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
)

from ...base import text
from ...files import configs, folders
from .calibration.tokens import encode
from .generating import check_context, longest_context
from .loading import from_pretrained

DEFAULT_CONTEXT = 512


class LanguageModel:
    """A causal language model on the hub or in a folder, whose weights have not been read yet.

    No code from its folder is run.

    Attributes:
        name: its name on the hub, or its folder.
        config: its config.
        model_class: the class that saved it.
        tokenizer: its tokenizer.
    """

    def __init__(self, name: str, tokenizer: Any = None) -> None:
        self.name = name
        path = Path(name)
        if (name.startswith(".") or path.is_absolute()) and not path.is_dir():
            raise FileNotFoundError(f"there is no folder {name!r}")
        self.refuse_adapter(path)
        if path.is_dir() and not (path / configs.CONFIG).exists():
            raise FileNotFoundError(
                f"cannot load {name!r}: it has no {configs.CONFIG}. If a run of prune or distill was "
                "interrupted there, repeat its command"
            )
        with self.loading():
            self.config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        self.model_class = self._saved_class()
        self.tokenizer = self._tokenizer() if tokenizer is None else tokenizer

    @property
    def vocabulary_size(self) -> int | None:
        return getattr(self.config.get_text_config(), "vocab_size", None)

    def refuse_adapter(self, folder: Path) -> None:
        if (folder / configs.ADAPTER_CONFIG).exists():
            raise ValueError(
                f"{self.name!r} holds an adapter: merge it into its base model, and save the merged model"
            )

    def context(self, asked: int | None) -> int:
        """Return the number of tokens per row: `asked`, or else the default. Raise if it is too long."""
        context = asked or min(DEFAULT_CONTEXT, longest_context(self.config))
        check_context(self.config, context)
        return context

    def load(self, folder: Path | None = None, *, dtype: Any = "auto") -> PreTrainedModel:
        """Load the model, packed if it was stored packed. If `folder` is given, read it from there."""
        source = self.name if folder is None else str(folder)
        options = {"dtype": dtype, "trust_remote_code": False, "output_loading_info": True}
        with self.loading():
            if folders.is_packed(Path(source)):
                model, report = from_pretrained(source, self.model_class, **options)
            else:
                # Several model types can share a class, and the config decides how weights are named.
                model, report = self.model_class.from_pretrained(
                    source, config=copy.deepcopy(self.config), **options
                )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{self.name!r} lacks the weights {text.some_names(missing)}")
        ordinary_tokens = len(self.tokenizer) - len(self.tokenizer.added_tokens_decoder)
        self.check_embeds(model, ordinary_tokens - 1)
        return model

    def check_embeds(self, model: PreTrainedModel, highest_token: int) -> None:
        """Raise if the loaded model's embedding has no row for this token."""
        if highest_token >= len(model.get_input_embeddings().weight):
            raise ValueError(f"the tokenizer of {self.name!r} gives tokens that its embedding lacks")

    @contextmanager
    def loading(self, what: str = "") -> Iterator[None]:
        """Turn the errors of transformers' loaders into one line that names the model."""
        try:
            yield
        except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
            raise ValueError(f"cannot load {what}{self.name!r}: {' '.join(str(error).split())}") from None

    def _saved_class(self) -> Any:
        name = (self.config.architectures or [self.config.model_type])[0]
        saved: Any = getattr(transformers, name, None)
        if hasattr(saved, "can_generate"):
            is_causal = saved.can_generate()
        else:  # A config may name no class, or one that transformers has renamed.
            saved, is_causal = AutoModelForCausalLM, type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        if not is_causal or self.config.is_encoder_decoder:
            raise ValueError(
                f"{self.name!r} is a {name}, and this command takes causal language models: call "
                "sparsetensor.prune(model, sparsity, batches) from Python"
            )
        return saved

    def _tokenizer(self) -> Any:
        with self.loading("the tokenizer of "):
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        # Without its files, transformers makes a tokenizer that knows only special tokens.
        if set(encode(tokenizer, "the text")) <= set(tokenizer.all_special_ids):
            raise ValueError(f"{self.name!r} has no tokenizer: save one there, with its save_pretrained")
        return tokenizer
