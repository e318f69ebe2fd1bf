"""Making masks. Each function returns what `sparsify` takes, and leaves the model as it is."""

from .one_shot import magnitude

__all__ = ["magnitude"]
