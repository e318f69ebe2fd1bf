"""What sparsetensor adds to Hugging Face's transformers, which reads packed folders after this import."""

import importlib
from typing import TYPE_CHECKING

import transformers
from packaging.version import Version

from .callback import PruningCallback
from .callback import _Widening as _Widening  # Released pickles name this load hook by this path.

if TYPE_CHECKING:
    from .calibration.own_text import generate_calibration
    from .loading import from_pretrained
    from .pipelining import pipeline
    from .saving import save_pretrained
    from .tensor_parallel import parallelize

__all__ = [
    "PruningCallback",
    "from_pretrained",
    "generate_calibration",
    "parallelize",
    "pipeline",
    "save_pretrained",
]

# Each is imported on first use, so that a name which transformers has moved breaks only what needs it.
_MODULES = {
    "from_pretrained": ".loading",
    "generate_calibration": ".calibration.own_text",
    "parallelize": ".tensor_parallel",
    "pipeline": ".pipelining",
    "save_pretrained": ".saving",
}
_IS_RECENT = Version(transformers.__version__).release >= (5, 27)

if _IS_RECENT:
    importlib.import_module(".quantizer", __name__)  # It registers itself with transformers.


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    advice = "To get the versions that are tested, install sparsetensor with its extra [huggingface]"
    if not _IS_RECENT:
        raise ImportError(f"{name} needs transformers 5.27 or newer. {advice}")
    try:
        return getattr(importlib.import_module(_MODULES[name], __name__), name)
    except ImportError as error:
        raise ImportError(f"{name} cannot be used here, since {error}. {advice}") from error
