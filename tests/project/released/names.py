"""Describe the public API and the command line as JSON, and say how a signature breaks an earlier one."""

import argparse
import importlib
import inspect
from contextlib import suppress
from inspect import Parameter
from unittest import mock

import torch
from torch import nn

import sparsetensor as st
from sparsetensor import cli

from .process_group import single_rank

MODULES = [
    "sparsetensor",
    *(f"sparsetensor.{name}" for name in ("deltas", "distributed", "optim", "pipeline", "pruning")),
]
TRAINER_MODULES = [f"sparsetensor.integrations.{name}" for name in ("huggingface", "lightning", "peft")]
_REQUEST = "sparsetensor.pipeline.p2p:Request"
NOT_CONSTRUCTED_BY_USERS = [_REQUEST, "sparsetensor:SparseTensor"]
# SparseTensor's other members are torch.Tensor's.
_TENSOR_MEMBERS = ["background", "from_dense", "indices", "mask", "nnz", "to_dense", "values"]
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def public_objects(modules):
    """Return what these modules export, and the public members of those classes, by name."""
    found = {}
    for module in map(importlib.import_module, modules):
        found |= {f"{module.__name__}:{name}": getattr(module, name) for name in module.__all__}
    if "sparsetensor.pipeline" in modules:
        found[_REQUEST] = look_up(_REQUEST)
    for name, cls in list(found.items()):
        if inspect.isclass(cls):
            found |= {f"{name}.{member}": getattr(cls, member) for member in public_members(cls)}
    return found


def describe_api():
    """Return each public name's signature, or None where users do not call it, and each object's fields."""
    found = public_objects(MODULES + TRAINER_MODULES)
    signatures = {name: signature_of(value) for name, value in found.items()}
    signatures |= dict.fromkeys(NOT_CONSTRUCTED_BY_USERS)
    fields = {label: _fields(instance) for label, instance in instances().items()}
    return {"signatures": signatures, "fields": fields}


def look_up(name):
    """Return the object that a name such as "sparsetensor.optim:HostOffload.step" stands for."""
    module, attributes = name.split(":")
    value = importlib.import_module(module)
    for attribute in attributes.split("."):
        value = getattr(value, attribute)
    return value


def public_members(cls):
    """Return the names of the public methods and properties that this package defines for a class."""
    if cls is st.SparseTensor:
        return _TENSOR_MEMBERS
    ours = [base for base in cls.__mro__ if base.__module__.startswith("sparsetensor")]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_")})


def instances():
    """Return one of each result and of each object that has public attributes."""
    layer = st.sparsify(nn.Linear(4, 4), {"weight": torch.eye(4)})
    layer.weight.detach().cumsum(0)  # No rule serves this op, so `fallbacks` has a row.
    with single_rank():
        channel = st.pipeline.Channel("torch")
        channel.close()
        pipeline = st.pipeline.Pipeline([nn.Linear(4, 4)], nn.MSELoss(), transport="torch")
        pipeline.close()
    return {
        "summary()": st.summary(layer),
        "summary().rows[0]": st.summary(layer).rows[0],
        "fallbacks()": st.fallbacks(),
        "fallbacks().rows[0]": st.fallbacks().rows[0],
        "PackedState()": st.distributed.PackedState(),
        "TopKState()": st.distributed.TopKState(),
        "HostOffload()": st.optim.HostOffload(layer.parameters(), torch.optim.SGD),
        "EarlyBird()": st.pruning.EarlyBird(layer, 0.5),
        "Channel()": channel,
        "Pipeline()": pipeline,
    }


def _fields(instance):
    return sorted(name for name in getattr(instance, "_fields", None) or vars(instance) if name[0] != "_")


def signature_of(value):
    """Return a callable's signature as text, without annotations. Exceptions and other values give None."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return None
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=Parameter.empty) for parameter in parameters]))


def breaking_changes(old, new):
    """List the ways in which a call that fits the `old` signature may fail or differ with the `new` one."""
    old, new = (inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters for text in (old, new))
    new_kinds, changes = {parameter.kind for parameter in new.values()}, []
    for position, (name, parameter) in enumerate(old.items()):
        if parameter.kind in _VARIADIC:
            if parameter.kind not in new_kinds:
                changes.append(f"{parameter} is gone")
        elif name not in new:
            changes.append(f"{name} is gone")
        elif new[name].kind != parameter.kind:
            changes.append(f"{name} is now {new[name].kind.description}")
        elif parameter.default is not Parameter.empty and repr(new[name].default) != repr(parameter.default):
            changes.append(f"{parameter} is now {new[name]}")
        elif parameter.kind != Parameter.KEYWORD_ONLY and list(new).index(name) != position:
            changes.append(f"{name} has moved")
    for name, parameter in new.items():
        if name not in old and parameter.kind not in _VARIADIC and parameter.default is Parameter.empty:
            changes.append(f"{name} is new and required")
    return changes


def describe_command():
    """Return each subcommand's arguments, by flag or by position. The command's own are under ""."""
    parse = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with parse as parse_args, suppress(SystemExit):
        cli.main([])
    parser = parse_args.call_args.args[0]
    (subcommands,) = (action.choices for action in parser._actions if isinstance(action.choices, dict))
    return {name: _arguments(one) for name, one in {"": parser, **subcommands}.items()}


def _arguments(parser):
    arguments = {}
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        takes_value = action.nargs != 0
        for name in action.option_strings or [f"position {positional.index(action)}"]:
            arguments[name] = {
                "required": action.required,
                "takes_value": takes_value,
                "default": action.default if takes_value else None,
                "choices": list(action.choices or []),
            }
    return arguments
