"""Refusing to run or save a layer that another rank of a pipeline trains, since this copy is out of date.

A pickled model names the hooks by this module's path, so they must stay importable from here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

_IS_STALE = "_is_trained_elsewhere"


def mark(layer: nn.Module) -> None:
    """Make the layer's `forward` and `state_dict` raise, until it has loaded a checkpoint."""
    if _IS_STALE not in vars(layer):
        layer.register_forward_pre_hook(_refuse)
        layer.register_state_dict_pre_hook(_refuse)
        layer.register_load_state_dict_post_hook(_after_load)
    vars(layer)[_IS_STALE] = True


@contextmanager
def tolerated(model: nn.Module) -> Iterator[None]:
    """Within this context, allow `state_dict` on stale layers, for a model that is about to be loaded."""
    stale = [module for module in model.modules() if vars(module).get(_IS_STALE)]
    for layer in stale:
        vars(layer)[_IS_STALE] = False
    try:
        yield
    finally:
        for layer in stale:
            mark(layer)


def _refuse(layer: nn.Module, *_: object) -> None:
    if vars(layer)[_IS_STALE]:
        raise ValueError(
            "this model went into a pipeline, which has changed only this rank's stage of it. Use the "
            "pipeline's evaluate or predict, or save the pipeline on every rank and load the result"
        )


def _after_load(layer: nn.Module, outcome: Any) -> None:
    if not outcome.missing_keys:
        vars(layer)[_IS_STALE] = False
