"""Finding a model's own name for a key that was made with other wrappers around the model or its layers."""

import difflib
from collections import defaultdict
from collections.abc import Mapping

# What DDP, torch.compile, activation checkpointing, FSDP and PEFT put into names.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "base_layer"}
_PEFT_MODEL = ".base_model.model."


class AmbiguousName(ValueError):
    """A key fits several names once wrappers are ignored."""


class Names:
    """A model's names, each with what it names. Two names for one object are never ambiguous."""

    def __init__(self, named: Mapping[str, object]) -> None:
        self._named = named
        self._by_bare: dict[str, list[str]] = defaultdict(list)
        for name in named:
            self._by_bare[bare(name)].append(name)

    def find(self, *keys: str) -> str | None:
        """The name that one of the keys stands for: an exact match first, then one that ignores wrappers."""
        for key in keys:
            if key in self._named:
                return key
        for key in keys:
            if names := self._by_bare.get(bare(key)):
                if len({id(self._named[name]) for name in names}) > 1:
                    raise AmbiguousName(
                        f"{keys[0]!r} could mean {' or '.join(map(repr, names))}: use the exact name"
                    )
                return names[0]
        return None

    def suggestion(self, key: str) -> str:
        """To end a sentence with, if any name is near."""
        nearest = difflib.get_close_matches(bare(key)[:300], list(self._by_bare), n=1, cutoff=0.3)
        return f": did you mean {self._by_bare[nearest[0]][0]!r}?" if nearest else ""


def bare(name: str) -> str:
    *path, leaf = f".{name}".replace(_PEFT_MODEL, ".").split(".")[1:]
    return ".".join([*(part for part in path if part not in _WRAPPERS), leaf])
