"""What sparsetensor adds to Hugging Face's transformers."""

from .callback import PruningCallback, _Widening

# A pickled model names its load hook by this path.
_Widening.__module__ = __name__

__all__ = ["PruningCallback"]
