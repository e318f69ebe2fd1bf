"""What lets the pickles of earlier releases load. `tests/fixtures/` has a pickle for each case here.

A pickle names a class by its module, and holds the attributes that its object had at the time.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# The classes that a1a6493 kept in other modules: their old module, their new one, and their names.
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
    """Add the attributes that an `EarlyBird` did not have in a1a6493."""
    return {"_average": 0.0, "_averages": {}, "_earlier_sizes": None} | stored


def rigl_attributes(stored: dict[str, Any]) -> dict[str, Any]:
    """Rename the attribute that a `RigL` called `_digests` in a1a6493. It was always pickled empty."""
    return {key: value for key, value in stored.items() if key != "_digests"} | {"_gradients": {}}
