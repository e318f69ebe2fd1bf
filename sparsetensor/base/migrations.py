"""Support for loading the pickles of earlier releases. `tests/fixtures/` has a pickle for each case here.

A pickle refers to a class by its module path, and contains the attributes that the object had when it was
saved. So moving a class or changing its attributes needs a migration here.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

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


def early_bird_attributes(stored: dict[str, Any]) -> dict[str, Any]:
    """Add the attributes that an `EarlyBird` pickled at commit a1a6493 lacks."""
    return {"_average": 0.0, "_averages": {}, "_earlier_sizes": None} | stored


def rigl_attributes(stored: dict[str, Any]) -> dict[str, Any]:
    """Rename `_digests`, which is always empty, to `_gradients` in a `RigL` pickled at commit a1a6493."""
    return {key: value for key, value in stored.items() if key != "_digests"} | {"_gradients": {}}
