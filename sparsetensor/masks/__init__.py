"""Turning the user's masks into `Pattern`s for a model's parameters. Nothing here changes the model."""

from .matching import Target, match

__all__ = ["Target", "match"]
