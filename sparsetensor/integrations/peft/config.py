"""`keep_sparse`, and the LoRA config that it returns.

The config registers the layer of `layer.py` as a custom module with PEFT, and is saved under its own
`peft_type`.

A pickled model names the config's class by this module's path, so it must stay importable from here.
"""

import copy
from dataclasses import dataclass, field, fields
from typing import Any

from peft import PEFT_TYPE_TO_CONFIG_MAPPING, LoraConfig, PeftType
from peft.utils.hotswap import CONFIG_KEYS_TO_CHECK
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...base.formats import check_version
from .layer import SparseLoraLinear, refuse_layer

# PEFT ignores unknown options but rejects an unknown type. So without this module a sparse adapter fails to
# load, instead of silently loading as plain LoRA.
_STORED_TYPE = "SPARSETENSOR_LORA"
_FORMAT_VERSION = 1
# Other initialisations change the base model's weights, or are variants with their own forward pass.
_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "nora")
_REFUSED_OPTIONS = ("megatron_config", "target_parameters", "use_qalora")


@dataclass
class SparseLoraConfig(LoraConfig):
    """The config of an adapter that computes `W + (BA) * mask`.

    Attributes:
        keep_sparse: marks a variant of LoRA, so that PEFT layers without support for it raise an error.
        sparsetensor_version: the version of the stored format.
        sparsetensor_masks: in a config that was loaded, the digest of each packed layer's mask at saving.
        masks_met: the digests for the layers that this adapter has been added to. Saving merges them into
            `sparsetensor_masks`.
    """

    keep_sparse: bool = field(default=True, metadata={"is_lora_variant": True})
    sparsetensor_version: int = _FORMAT_VERSION
    sparsetensor_masks: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_version({"version": self.sparsetensor_version}, _FORMAT_VERSION, "sparse adapter")
        self.masks_met: dict[str, str] = {}
        layers: dict[type[nn.Module], Any] = {
            nn.Linear: SparseLoraLinear,
            Conv1D: SparseLoraLinear,
            nn.Module: refuse_layer,
        }
        self._register_custom_module(layers)

    def to_dict(self) -> dict[str, Any]:
        """Return the dict to save, with a `peft_type` that only this module registers."""
        return super().to_dict() | {
            "peft_type": _STORED_TYPE,
            "sparsetensor_masks": self.sparsetensor_masks | self.masks_met,
        }


PEFT_TYPE_TO_CONFIG_MAPPING[_STORED_TYPE] = SparseLoraConfig  # type: ignore[index]
# `hotswap_adapter` only copies factors, so it must not swap a plain adapter and a sparse one.
CONFIG_KEYS_TO_CHECK[PeftType.LORA].append("keep_sparse")


def keep_sparse(config: LoraConfig) -> LoraConfig:
    """Return a copy of a LoRA config whose adapters change only the weights that the masks keep.

    A layer then computes with `W + (BA) * mask`. So `merge_and_unload()` is exact, and the model stays
    packed. A saved adapter remembers that it is sparse.

    Args:
        config: a `peft.LoraConfig` for `Linear` or `Conv1D` layers.

    Raises:
        TypeError: `config` belongs to a PEFT method other than LoRA.
        ValueError: one of its options cannot keep a mask, such as `use_dora`.

    Example:
        >>> model = peft.get_peft_model(model, keep_sparse(peft.LoraConfig(r=16)))  # doctest: +SKIP
    """
    if type(config) not in (LoraConfig, SparseLoraConfig):
        raise TypeError(f"keep_sparse takes a peft.LoraConfig, not a {type(config).__name__}")
    options = {option.name: getattr(config, option.name) for option in fields(LoraConfig) if option.init}
    variants = [option.name for option in fields(LoraConfig) if option.metadata.get("is_lora_variant")]
    refused = [name for name in (*variants, *_REFUSED_OPTIONS) if options[name]]
    if config.init_lora_weights not in _INITIALISATIONS:
        refused.append(f"init_lora_weights={config.init_lora_weights!r}")
    if type(config) is LoraConfig and config._custom_modules:
        refused.append("custom modules")
    if refused:
        raise ValueError(
            f"an adapter with {' and '.join(refused)} cannot be kept sparse: leave that out, or train "
            "without keep_sparse, and call sparsetensor.densify(model) before a merge"
        )
    return SparseLoraConfig(**copy.deepcopy(options))
