"""Finding the model's state dict inside a training checkpoint, which also holds other state."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from .container import unreadable_error
from .pickles import skipped_error
from .rebuilding import Skipped

_MAX_DEPTH = 4
# Lightning keeps copies of weights under these keys, which are never the model.
_IGNORED_KEYS = ("callbacks", "hyper_parameters")


def find(stored: object, path: Path, key: str | None) -> tuple[dict[str, torch.Tensor], str]:
    """Return the state dict under a dotted key, or without a key the checkpoint's only model, and its key.

    The key of a state dict at the top level is empty.

    Raises:
        ValueError: there is none, or there are several and no key.
    """
    parts = dict(_parts(stored, "", set(), _MAX_DEPTH))
    models = _outermost([name for name, part in parts.items() if _is_model(part)])
    listed = ", ".join(map(repr, models))
    if key is None and len(models) > 1:
        raise unreadable_error(
            path, f"it holds several models, under {listed}. Choose one with --key, or with key= in load"
        )
    if key is None:
        plain = [name for name, part in parts.items() if _holds_only_tensors(part)]
        key = models[0] if models else plain[0] if len(plain) == 1 else ""
    chosen = parts.get(key)
    if isinstance(chosen, Skipped):
        raise skipped_error(path, repr(key), chosen)
    if chosen is None and not key:
        raise unreadable_error(path, f"it holds a {type(stored).__name__}, and no dict of tensors")
    if not isinstance(chosen, Mapping):
        known = f"its models are under {listed}" if any(models) else "leave the key out"
        raise unreadable_error(path, f"it has no state dict under {key!r}: {known}")
    for name, value in chosen.items():
        if not isinstance(name, str):
            raise unreadable_error(path, "it is not a state dict: its keys are not all names")
        if isinstance(value, Skipped):
            raise skipped_error(path, repr(name), value)
        if not isinstance(value, torch.Tensor):
            advice = (
                "Select it with --key, or key= in load"
                if _is_model(value)
                else "Save only tensors, by their names"
            )
            raise unreadable_error(
                path, f"it is not a state dict: {name!r} is a {type(value).__name__}. {advice}"
            )
    is_deepspeed = isinstance(stored, Mapping) and "param_shapes" in stored
    if is_deepspeed and any(tensor.shape == (0,) for tensor in chosen.values()):
        raise unreadable_error(
            path, "DeepSpeed's ZeRO-3 has left its weights empty: join them with its zero_to_fp32.py first"
        )
    return dict(chosen), key


def _parts(value: object, key: str, seen: set[int], depth: int) -> Iterator[tuple[str, object]]:
    """Yield each nested dict and Skipped with its dotted key, leaving out optimizers and `_IGNORED_KEYS`."""
    if isinstance(value, Mapping | Skipped):
        yield key, value
    if depth == 0 or id(value) in seen or not isinstance(value, Mapping | list | tuple):
        return
    seen.add(id(value))
    for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        is_optimizer = isinstance(item, Mapping) and "param_groups" in item
        if isinstance(name, str | int) and name not in ("", *_IGNORED_KEYS) and not is_optimizer:
            yield from _parts(item, f"{key}.{name}" if key else str(name), seen, depth - 1)


def _outermost(keys: list[str]) -> list[str]:
    """Drop the keys that are nested inside another key. `keys` must be in depth-first order."""
    kept: list[str] = []
    for key in keys:
        if not kept or (kept[-1] and not key.startswith(f"{kept[-1]}.")):
            kept.append(key)
    return kept


def _is_model(part: object) -> bool:
    """Return whether this is a pickled module, or a dict of mostly tensors that includes a weight matrix."""
    if not isinstance(part, Mapping):
        return isinstance(part, Skipped) and part.has_weights
    tensors = [value for value in part.values() if isinstance(value, torch.Tensor)]
    unreadable = sum(isinstance(value, Skipped) and value.has_weights for value in part.values())
    has_matrix = any(tensor.dim() > 1 and tensor.is_floating_point() for tensor in tensors)
    return 2 * (len(tensors) + unreadable) > len(part) and (has_matrix or unreadable > 0)


def _holds_only_tensors(part: object) -> bool:
    return isinstance(part, Mapping) and {isinstance(v, torch.Tensor) for v in part.values()} == {True}
