"""Support for loading the pickles of earlier releases. `tests/fixtures/` has a pickle for each case here.

A pickle refers to a class by its module path, and contains the attributes that the object had when it was
saved. So moving a class or changing its attributes needs a migration here.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

# The classes that were in other modules at commit a1a6493: the old module, the new module, and the names.
_MOVED_CLASSES = [
    ("sparsetensor.report", "sparsetensor.model.summary", ("Summary", "Row")),
    ("sparsetensor.slow_spots", "sparsetensor.model.fallbacks", ("Fallbacks",)),
]


def register_moved_classes() -> None:
    """Make each moved class importable from its old module, which holds nothing else."""
    for old, new, names in _MOVED_CLASSES:
        sys.modules[old] = module = ModuleType(old)
        vars(module).update({name: getattr(import_module(new), name) for name in names})


def early_bird_attributes(stored: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the attributes of an `EarlyBird` that was pickled before it was a pruner, and of its history."""
    suffix = ".weight" if stored["_score"] == "batchnorm" else ""
    sizes = {f"{name}{suffix}".lstrip("."): size for name, size in stored["_sizes"].items()}
    averages = list(stored.get("_averages", {}).values())
    history = _history_by_name(list(stored["_history"]), averages, sizes, stored["_history"].maxlen)
    same = ("_model", "_sparsity", "_budget", "_tolerance", "_distance", "_score", "distances")
    return {key: stored[key] for key in same} | {
        "_names": list(sizes),
        "_earlier_names": [list(stored.get("_earlier_sizes") or sizes)],
        "_steps": len(stored["distances"]),
        "_every": None,
        "_start": 0,
        "_has_ticket": False,
    }, history


def early_bird_state(
    stored: dict[str, Any], score: str, sparsity: float, window: int, choices: list[dict[str, torch.Size]]
) -> tuple[list[str], dict[str, Any]]:
    """Convert version 1 or 2 of an `EarlyBird`'s state, which lists sizes and has no names, to version 3.

    `choices` has the weights that the state may cover. The names of those that fit are returned too.
    """
    for shapes in choices:
        sizes = {name: shape.numel() for name, shape in shapes.items()}
        if stored.get("of") == [score, sparsity, list(sizes.values())]:
            return list(sizes), {
                "version": 3,
                "steps": len(stored["distances"]),
                "distances": stored["distances"],
                "has_ticket": False,
                "history": _history_by_name(stored["masks"], stored.get("averages", []), sizes, window),
            }
    raise ValueError("this is not the state of an EarlyBird with these layers, score and sparsity")


def _history_by_name(
    masks: list[torch.Tensor], averages: list[torch.Tensor], sizes: dict[str, int], window: int
) -> dict[str, Any]:
    """Split the vectors that each held one mask of all weights into a matrix for each weight."""
    lengths, masks = [(size + 7) // 8 for size in sizes.values()], masks[-window:]
    if any((bits.shape, bits.dtype) != ((sum(lengths),), torch.uint8) for bits in masks):
        raise ValueError("this EarlyBird's stored masks are damaged")
    unused = [torch.zeros(sum(lengths), dtype=torch.uint8, device="cpu")] * (window - len(masks))
    matrices = torch.stack(unused + [bits.cpu() for bits in masks], dim=1).split(lengths)
    return {
        "length": len(masks),
        "has_averages": bool(averages),
        "masks": dict(zip(sizes, matrices)),
        "averages": dict(zip(sizes, averages)),
    }


def rigl_attributes(stored: dict[str, Any]) -> dict[str, Any]:
    """Rename `_digests`, which is always empty, to `_gradients` in a `RigL` pickled at commit a1a6493."""
    return {key: value for key, value in stored.items() if key != "_digests"} | {"_gradients": {}}


def lightning_callback_state(pruner_state: dict[str, Any]) -> dict[str, Any]:
    """Convert the state of Lightning's `PruningCallback` up to c51051e, which was only the pruner's."""
    return {"version": 1, "pruner": pruner_state, "masks": {}, "bytes": None, "topk": None}
