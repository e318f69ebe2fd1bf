"""Reading a pickle as plain data. Where it would import or call something, that is only written down.

`torch.load(weights_only=True)` refuses a whole file for one unknown object, and knows only protocol 2.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}


@dataclass(frozen=True)
class Global:
    """The dotted name of something that the pickle would import."""

    name: str


@dataclass(eq=False, repr=False)
class Call:
    """An object that the pickle would make.

    Attributes:
        name: the dotted name of the class or function that would be called.
        arguments: what that would be given.
        state: what the object's `__setstate__` would be given.
        items: what would be assigned to its keys, as for a subclass of dict.
    """

    name: str
    arguments: Any = ()
    state: Any = None
    items: dict[object, object] = field(default_factory=dict)


def parse(stream: Any, persistent: Callable[[Any], object]) -> Any:
    """Read one pickle of any protocol from a stream, as built-in values, Globals and Calls.

    Sets become lists. A damaged pickle can raise any exception.

    Args:
        stream: has `read` and `readline`, and is left just after the pickle.
        persistent: gives what stands for an id of data that is stored outside the pickle.
    """
    stack: list[Any] = []
    below_marks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name == "MARK":
            below_marks.append(stack)
            stack = []
        elif opcode.name in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif opcode.name in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif opcode.name == "STOP":
            (result,) = stack
        elif opcode.name == "BINPERSID":
            stack.append(persistent(stack.pop()))
        elif opcode.name == "PROTO":
            if stack or below_marks:
                raise ValueError("unexpected PROTO in its pickle")
        elif opcode.name != "FRAME":
            count, marked = len(opcode.stack_before), []
            if pickletools.markobject in opcode.stack_before:
                count = opcode.stack_before.index(pickletools.markobject)
                marked, stack = stack, below_marks.pop()
            operands = [stack.pop() for _ in range(count)][::-1] + marked
            if opcode.stack_after:
                stack.append(_result(opcode, argument, operands))
    return result


def _result(opcode: pickletools.OpcodeInfo, argument: Any, operands: list[Any]) -> object:
    """Return what an instruction leaves on the stack in place of its operands."""
    match opcode.name, operands:
        case "GLOBAL", _:
            return Global(argument.replace(" ", "."))
        case "STACK_GLOBAL", [str(module), str(name)]:
            return Global(f"{module[:200]}.{name[:200]}")
        case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX", [function, tuple(arguments), *_]:
            is_named = isinstance(function, Global)  # Otherwise it is the result of another call.
            return Call(function.name if is_named else f"{function.name[:400]}()", arguments)
        case "BUILD", [Call() as call, state]:
            call.state = state
            return call
        case "EMPTY_TUPLE" | "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3", _:
            return tuple(operands)
        case "EMPTY_LIST" | "LIST" | "EMPTY_SET" | "FROZENSET", _:
            return operands
        case "APPEND" | "APPENDS" | "ADDITEMS", [list() | Call() as target, *items]:
            if isinstance(target, list):
                target.extend(items)
            return target
        case "EMPTY_DICT" | "DICT", _:
            return _pairs(operands)
        case "SETITEM" | "SETITEMS", [dict() | Call() as target, *items]:
            (target.items if isinstance(target, Call) else target).update(_pairs(items))
            return target
        case "READONLY_BUFFER", [buffer]:
            return buffer
        case name, [] if name in _CONSTANTS:
            return _CONSTANTS[name]
        case name, [] if argument is not None and opcode.stack_after != [pickletools.anyobject]:
            return argument  # A number, a string or bytes.
    raise ValueError(f"unexpected {opcode.name} in its pickle")


def _pairs(flat: list[Any]) -> dict[object, object]:
    """Pair alternating keys and values. A tuple is not hashed, since a deep one would overflow the stack."""
    keys = (Call("builtins.tuple") if isinstance(key, tuple | list) else key for key in flat[::2])
    return dict(zip(keys, flat[1::2], strict=True))
