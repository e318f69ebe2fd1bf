"""Sending a model's weights from a trainer to its workers, as exact deltas between versions.

`states.py` puts a model's tensors into one flat form, and `patches.py` encodes the difference between two
such tensors. `chain.py` writes a version's file and replays a chain of files, and `folder.py` finds, moves
and removes those files. `installing.py` changes a worker's model. docs/reference/formats.md has the format.
"""

from .publisher import Publisher
from .subscriber import Subscriber

__all__ = ["Publisher", "Subscriber"]
