"""From masks as people hold them to the patterns of a model's parameters. Nothing here changes the model."""

from .matching import Target, match

__all__ = ["Target", "match"]
