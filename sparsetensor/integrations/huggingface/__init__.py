"""The integration with Hugging Face's transformers. Importing it lets transformers load packed folders.

- Loading: `loading.py` has `from_pretrained`. transformers calls `quantizer.py`, which reads the checkpoint
  through `weight_loader.py`. `resuming.py` lets Trainer resume from a packed checkpoint.
- Saving: `saving.py` has `save_pretrained`, and `writing.py` writes the folder.
- Both directions use `conversions.py` to convert between the model's weights and the stored tensors.
- Pipeline parallelism: `pipelining.py` has `pipeline`. `stage_split.py` finds where a model can be cut, and
  `stages.py` runs one stage. Both use the placeholder modules of `stand_ins.py`.
- `tensor_parallel.py` has `parallelize`, and `shapes.py` describes a model for the planner.
- `sparsetensor prune` and `eval` use `calibration/` for text, `language_models.py` to load models,
  `source_folder.py` to copy the rest of the model's folder, and `measuring.py` for the report.

docs/reference/formats.md defines the format of a packed folder.
"""

import importlib
from typing import TYPE_CHECKING

import transformers
from packaging.version import Version

from .callback import PruningCallback
from .callback import _Widening as _Widening  # Existing pickles name this load hook by this path.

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

# Each function is imported on first use, so that if transformers moves a private name, only the functions
# that need that name break.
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
