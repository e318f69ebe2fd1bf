"""Unpickling with an inert placeholder in place of every class and function that the pickle names.

Nothing is imported, and no real class or function is called, so no code from the file can run.
`torch.load(weights_only=True)` is as safe, but refuses a whole file for one unknown object, and supports only
protocol 2. With `weights_only=False` and a custom unpickler, `torch.load` would still run a TorchScript
archive.
"""

import pickle
import pickletools
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar, Self


class Placeholder:
    """Stands for an object that the pickle would make, and records what the pickle does with it.

    Each name in a pickle gets a subclass, which stands for that class, function or constant.

    Attributes:
        name: the dotted name of the class or function that would be called.
        arguments: the arguments of that call.
        state: what the object's `__setstate__` would be given.
        entries: what would be assigned to the object's keys, as for a subclass of dict.
    """

    name: ClassVar[str]
    arguments: Any
    state: Any
    entries: dict[object, object]

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        self = super().__new__(cls)
        self.arguments, self.state, self.entries = arguments, None, {}
        return self

    def __call__(self, *arguments: object) -> "Placeholder":
        return named(f"{self.name}()")(*arguments)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries[key] = value

    def append(self, item: object) -> None:
        """Ignore an item that is added to a subclass of list or set, since weights are never kept in one."""

    add = append


@lru_cache(maxsize=4096)
def named(name: str) -> type[Placeholder]:
    """Return the placeholder for the class, function or constant of this dotted name."""
    return type("Placeholder", (Placeholder,), {"name": name[:400]})


def name_of(value: object) -> str | None:
    """Return the dotted name of a placeholder class that `named` made, and None for any other value."""
    return value.name if isinstance(value, type) and issubclass(value, Placeholder) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: Any, persistent_load: Callable[[Any], object]) -> None:
        self._persistent_load = persistent_load
        super().__init__(stream, fix_imports=False, encoding="latin-1")

    def persistent_load(self, saved_id: Any) -> object:
        return self._persistent_load(saved_id)

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if module in ("builtins", "__builtin__") and name == "getattr":
            # Below protocol 4, this is how a pickle names a class that is defined inside another.
            return lambda owner, attribute: named(f"{owner.name}.{attribute:.200}")
        return named(f"{module}.{name}")


def unpickle(stream: Any, persistent_load: Callable[[Any], object]) -> Any:
    """Read one pickle of any protocol into built-in values and placeholders. Corruption may raise anything.

    Args:
        stream: a file in memory, which is left positioned just after the pickle.
        persistent_load: returns the object for the persistent id of data that is stored outside the pickle.
    """
    # The unpickler allocates as much as a stored length or memo index asks for, so both are checked first.
    start = stream.tell()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream), start=1):
        if opcode.name.endswith("PUT") and argument > count:  # type: ignore[operator]
            raise ValueError("its pickle has an out-of-range memo index")
    stream.seek(start)
    return _Unpickler(stream, persistent_load).load()
