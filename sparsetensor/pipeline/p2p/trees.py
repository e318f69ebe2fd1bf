"""Splitting a nested message into its tensors and a tree that JSON can hold, and joining them again.

In a tree, None, bools, ints and strings stand for themselves. Every other node is a tagged list:

    ["tensor", n]                       the message's nth tensor
    ["float", digits]                   a float64, as 16 big-endian hex digits, so that every bit survives
    ["tuple", items], ["list", items]   a sequence
    ["dict", [[key, value], ...]]       a mapping

The file that `Pipeline.save_optimizer` writes uses the same trees.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

# What ranks send each other: tensors, numbers, strings and None, nested in tuples, lists and dicts. The type
# is Any, because only the sender and the receiver know a message's structure.
Message: TypeAlias = Any
# A message's structure in JSON's types, with ["tensor", n] in the place of its nth tensor.
Tree: TypeAlias = "bool | int | str | list[Tree] | None"

_SEQUENCES = {"tuple": tuple, "list": list}


def flatten(message: Message) -> tuple[Tree, list[torch.Tensor]]:
    """Return the message's tree and its tensors. Raise TypeError if it holds an unsupported type."""
    tensors: list[torch.Tensor] = []
    return _tree(message, tensors), tensors


def tensors_in(message: Message) -> list[torch.Tensor]:
    """Return the message's tensors, in the order of `flatten`."""
    return flatten(message)[1]


def unflatten(tree: object, tensors: Sequence[object]) -> Message:
    """Rebuild a message. Raise ValueError for a tree that `flatten` cannot have made."""
    try:
        return _build(tree, tensors)
    except (TypeError, ValueError, RecursionError, struct.error):
        raise ValueError("its structure is invalid") from None


# These two functions are not closures, because a recursive closure is a reference cycle. It would keep every
# message's tensors alive until the garbage collector runs.
def _tree(node: object, tensors: list[torch.Tensor]) -> Tree:
    """Return the tree of `node`, and append its tensors to `tensors`."""
    if isinstance(node, torch.Tensor):
        tensors.append(node)
        return ["tensor", len(tensors) - 1]
    if node is None or isinstance(node, bool | int | str):
        return node
    if isinstance(node, float):
        return ["float", struct.pack(">d", node).hex()]
    if isinstance(node, tuple | list):
        return ["tuple" if isinstance(node, tuple) else "list", [_tree(item, tensors) for item in node]]
    if isinstance(node, Mapping):
        return ["dict", [[_tree(key, tensors), _tree(value, tensors)] for key, value in node.items()]]
    raise TypeError(
        f"a {type(node).__name__} cannot travel between ranks: use tensors, numbers, strings and None, "
        "nested in tuples, lists and dicts"
    )


def _build(node: object, tensors: Sequence[object]) -> object:
    match node:
        case None | bool() | int() | str():
            return node
        case ["tensor", int(index)] if 0 <= index < len(tensors):
            return tensors[index]
        case ["float", str(digits)]:
            return struct.unpack(">d", bytes.fromhex(digits))[0]
        case ["tuple" | "list" as kind, list(items)]:
            return _SEQUENCES[kind](_build(item, tensors) for item in items)
        case ["dict", list(pairs)]:
            return {_build(key, tensors): _build(value, tensors) for key, value in pairs}
    raise TypeError
