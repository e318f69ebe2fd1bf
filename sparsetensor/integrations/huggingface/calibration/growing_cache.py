"""A key-value cache that grows in place.

transformers copies its whole cache for each new token. With many rows on a CPU, that takes longer than all
the matrix products. Its static cache would attend over the empty positions too, and not every model has one.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import DynamicCache, DynamicLayer

_SPARE_TOKENS = 64


def growing_cache(model: nn.Module) -> AbstractContextManager[object]:
    """Return a context in which the plain layers of the cache that `generate` makes grow in place."""

    def convert_layers(module: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
        for cache in kwargs.values():
            for layer in cache.layers if type(cache) is DynamicCache else ():
                # In its first step, a model may check a layer's exact class, and keep a reference to it.
                if type(layer) is DynamicLayer and layer.is_initialized:
                    layer.__class__ = _GrowingLayer

    return model.register_forward_pre_hook(convert_layers, with_kwargs=True)


class _GrowingLayer(DynamicLayer):
    """Its keys and values are views of two longer buffers."""

    _buffers: tuple[torch.Tensor, ...] = ()

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if self._buffers and end <= self._buffers[0].shape[-2]:
            for buffer, new in zip(self._buffers, (key_states, value_states)):
                buffer[..., start:end, :] = new
        else:
            joined = super().update(key_states, value_states, *args, **kwargs)
            self._buffers = tuple(F.pad(states, (0, 0, 0, _SPARE_TOKENS)) for states in joined)
        self.keys, self.values = (buffer[..., :end, :] for buffer in self._buffers)
        return self.keys, self.values
