"""Matching the keys of a mask or checkpoint to a model's names, ignoring wrappers such as DDP's `module.`."""

import difflib
from collections import defaultdict
from collections.abc import Mapping

# The parts that DDP, torch.compile, activation checkpointing, FSDP and PEFT insert into parameter names.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "base_layer"}
# The parts from wrappers that do not change a model's tensors. "module" is left out, because a model may have
# its own child of that name.
_CALL_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}
_PEFT_MODEL = ".base_model.model."


class AmbiguousName(ValueError):
    """A key fits several names once wrappers are ignored."""


class NameIndex:
    """Looks up keys among a model's names. Without an exact match, it ignores the wrappers in both.

    `named` maps each name to its object, because two names for the same object are never ambiguous.
    """

    def __init__(self, named: Mapping[str, object]) -> None:
        self._named = named
        self._by_unwrapped: dict[str, list[str]] = defaultdict(list)
        for name in named:
            self._by_unwrapped[without_wrappers(name)].append(name)

    def find(self, *keys: str) -> str | None:
        """Return the name that one of the keys means, or None. An exact match of any key comes first.

        Raises:
            AmbiguousName: without wrappers, a key fits the names of different objects.
        """
        for key in keys:
            if key in self._named:
                return key
        for key in keys:
            if names := self._by_unwrapped.get(without_wrappers(key)):
                if len({id(self._named[name]) for name in names}) > 1:
                    raise AmbiguousName(
                        f"{keys[0]!r} could mean {' or '.join(map(repr, names))}: use the exact name"
                    )
                return names[0]
        return None

    def suggestion(self, key: str) -> str:
        """Return ": did you mean ...?" to end a message with, or "" if no name is near the key."""
        nearest = difflib.get_close_matches(
            without_wrappers(key)[:300], list(self._by_unwrapped), n=1, cutoff=0.3
        )
        return f": did you mean {self._by_unwrapped[nearest[0]][0]!r}?" if nearest else ""


def without_wrappers(name: str) -> str:
    """Remove the parts that wrappers put into a dotted name. The last part always stays."""
    *path, leaf = f".{name}".replace(_PEFT_MODEL, ".").split(".")[1:]
    return ".".join([*(part for part in path if part not in _WRAPPERS), leaf])


def without_call_wrappers(name: str) -> str:
    """Remove the parts that compiling or checkpointing a layer puts into a dotted name."""
    return ".".join(part for part in name.split(".") if part not in _CALL_WRAPPERS)
