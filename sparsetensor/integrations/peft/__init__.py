"""LoRA for PEFT that preserves a packed model's masks. Importing it lets PEFT load such adapters."""

import peft
from packaging.version import Version

if Version(peft.__version__).release < (0, 22):
    raise ImportError("sparse adapters need peft 0.22 or newer: pip install -U peft")

from .config import keep_sparse

__all__ = ["keep_sparse"]
