"""Loading packed weights in transformers' own `from_pretrained`, through its quantizer interface.

Nothing is quantized here: a quantizer is the extension point that transformers calls while it loads a model.
This one hands the reading of the checkpoint to `weight_loader.py`.

A pickled model may name both classes by this module's path, so they must stay importable from here. The
modules that use transformers' private names are imported only when a model is loaded, so that if transformers
moves such a name, nothing else breaks.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...base.formats import check_version
from ...files import configs, folders
from ...files.configs import FOLDER_VERSION, QUANT_METHOD
from ...tensor import SparseTensor

if TYPE_CHECKING:
    from transformers.core_model_loading import WeightTransform

    from .weight_loader import WeightLoader


@register_quantization_config(QUANT_METHOD)
class PackedConfig(QuantizationConfigMixin):
    """The `quantization_config` of a packed folder.

    Attributes:
        version: the version of the folder format.
        weights: the file to load, or its index. Only version 1 stores this: see `configs.WEIGHTS_KEY`.
    """

    def __init__(self, version: int = FOLDER_VERSION, weights: str | None = None, **others: object) -> None:
        check_version({"version": version}, FOLDER_VERSION, "packed folder")
        if weights not in (None, *folders.PACKED_FILES):
            raise ValueError(f"the config is damaged: a packed folder has no weights in {weights!r}")
        self.quant_method, self.version, self.weights = QUANT_METHOD, version, weights


@register_quantizer(QUANT_METHOD)
class PackedQuantizer(HfQuantizer):
    """Packs a model's weights as they are loaded, and then detaches itself from the model.

    Attributes:
        transforms: transformers' conversions for the checkpoint.
    """

    is_trainable = is_qat_trainable = is_compileable = True

    def __init__(self, quantization_config: PackedConfig, **options: Any) -> None:
        # Otherwise transformers' threads would read every tensor at once.
        super().__init__(quantization_config, **options | {"pre_quantized": False})
        self.transforms: list[WeightTransform] = []
        self._files: Sequence[str] = ()
        self._devices: dict[str, Any] = {}
        self._reader: WeightLoader | None = None
        self._handed_over: list[WeightTransform] = []

    # `from_pretrained` calls the following methods, in this order.

    def validate_environment(self, device_map: object = None, **unused: object) -> None:
        """Record the device map. For "auto", transformers calls this again with the chosen devices."""
        self._devices.update(device_map if isinstance(device_map, Mapping) else {})

    def update_attn_implementation(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """Set the weight file's name. No other hook sees the config before the files are looked up."""
        if getattr(config, "distributed_config", None) is not None:
            raise ValueError(
                "transformers cannot shard packed weights: load the model without tp_plan or "
                "distributed_config, and use sparsetensor.distributed"
            )
        weights = configs.pop_weights_name(vars(config)) or self.quantization_config.weights
        if weights is None and config.name_or_path and (folder := Path(config.name_or_path)).is_dir():
            # The config may have been saved again on its own, which drops the file name.
            names = {path.name for path in folders.model_files(folder)}
            if all(name.startswith("model.packed") for name in names):
                weights = min(names.intersection(folders.PACKED_FILES), default=None)
        if weights in folders.PACKED_FILES:
            setattr(config, configs.WEIGHTS_KEY, weights)
        return config

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: Sequence[str] | None = None, **unused: object
    ) -> None:
        if not checkpoint_files:
            raise ValueError("packed weights load from files: call sparsetensor.load, or load_state_dict")
        if (first := Path(checkpoint_files[0])) in folders.model_files(first.parent):
            folders.check_one_model(first.parent)
        self._files = checkpoint_files

    def update_weight_conversions(
        self, weight_conversions: "list[WeightTransform]", model: PreTrainedModel
    ) -> "list[WeightTransform]":
        from .weight_loader import WeightLoader

        self.transforms = weight_conversions
        self._reader = WeightLoader(model, self._files, weight_conversions, self._devices)
        self._handed_over = [self._reader]
        return self._handed_over

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: torch.Tensor) -> float:
        """Return the bytes per element, which transformers uses to choose devices and to reserve memory.

        An ordinary checkpoint does not say how small its weights will be once packed. They count as dense
        while devices are chosen. No memory is reserved for them, because the allocator would never return a
        dense-sized block to the GPU.
        """
        if self._reader is None:
            return param.element_size()
        if self._devices and not self._reader.is_packed:
            return 0
        return param.element_size() * self._reader.share_of_dense_bytes(param_name)

    def postprocess_model(self, model: PreTrainedModel, **unused: object) -> PreTrainedModel:
        """Detach from the model, so it can be cast, compiled and trained like one that `sparsify` packed."""
        from . import resuming, writing

        assert self._reader is not None
        if not self._reader.postpones:
            self._reader.close()
        # transformers uses the same list to load an adapter that comes with the model.
        self._handed_over[:] = self.transforms
        self._files, self._reader, self._handed_over = (), None, []
        self.remove_quantization_config(model)
        model._weight_conversions = [transform for transform in self.transforms if transform.was_used()]
        vars(model.config).pop(configs.WEIGHTS_KEY, None)
        if has_packed_weights(model):
            # This setting marks any weights that transformers saves with the config as newer than a packed
            # file in the same folder.
            model.config.quantization_config = PackedConfig()
            model.register_load_state_dict_pre_hook(resuming.before_load)
            model.save_pretrained = writing.OwnSave(model)
        return model

    def is_serializable(self) -> bool:
        """Refuse `save_pretrained` on an unpickled model that still has this quantizer attached."""
        raise RuntimeError("save this model with sparsetensor.integrations.huggingface.save_pretrained")


def has_packed_weights(model: PreTrainedModel) -> bool:
    return any(isinstance(parameter, SparseTensor) for parameter in model.parameters())
