"""What sparsetensor adds to Hugging Face's transformers, which reads packed folders after this import."""

import transformers
from packaging.version import Version

from .callback import PruningCallback, _Widening

# A pickled model names its load hook by this path.
_Widening.__module__ = __name__

_OLDEST_FOR_FOLDERS = "5.27"

__all__ = ["PruningCallback"]

if Version(transformers.__version__).release >= Version(_OLDEST_FOR_FOLDERS).release:
    from .calibration.own_text import generate_calibration
    from .loading import from_pretrained
    from .pipelining import pipeline
    from .saving import save_pretrained

    __all__ += ["from_pretrained", "generate_calibration", "parallelize", "pipeline", "save_pretrained"]


def __getattr__(name: str) -> object:
    if name not in ("from_pretrained", "generate_calibration", "parallelize", "pipeline", "save_pretrained"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in __all__:
        raise ImportError(
            f"{name} needs transformers {_OLDEST_FOR_FOLDERS} or newer: pip install -U transformers"
        )
    from .tensor_parallel import parallelize  # Only this needs a torch with torch.distributed.

    return parallelize
