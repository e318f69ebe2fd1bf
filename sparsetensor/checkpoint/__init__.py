"""Saving a model to a packed file, loading it from one, and converting files."""

from .saving import load, save

__all__ = ["load", "save"]
