"""A pipeline's weights and optimizer state, each as one packed file that knows nothing of the grid."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..base.formats import check_version
from ..checkpoint.loading import loading
from ..checkpoint.saving import checked_state
from ..files import container, packed
from ..files.container import Spec
from ..files.contents import Contents, Entry, contents_of
from .grid import Grid
from .p2p import trees
from .p2p.decoder import DTYPE_NAMES
from .ties import Tie

_FORMAT_VERSION = 1
_INDEX = "optimizer.json"

Target = str | os.PathLike[str]


def _write(grid: Grid, path: Target, own: Contents, ties: Mapping[str, str]) -> None:
    """A collective. Rank 0 writes, and fetches the other stages' tensors one at a time."""
    channel = grid.channel
    facts = {name: (str(e.spec.dtype), e.spec.shape, e.nnz) for name, e in own.entries.items()}
    stages = grid.gather((facts, own.ties) if grid.replica == 0 else None)[: grid.stages]

    def fetch(name: str, stage: int) -> torch.Tensor:
        with grid.fatal():
            channel.send(name, stage)
            return channel.receive(stage).wait()

    with grid.agreement():
        if grid.rank == 0:
            whole = Contents({}, {})
            for stage, (entries, own_ties) in enumerate(stages):  # type: ignore[misc]
                for name, (dtype, shape, nnz) in entries.items():
                    read = partial(fetch, name, stage) if stage else own.entries[name].read
                    whole.entries[name] = Entry(
                        Spec(DTYPE_NAMES[dtype.removeprefix("torch.")], shape), nnz, read
                    )
                whole.ties.update(own_ties)
            whole.ties.update({name: whole.ties.get(first, first) for name, first in ties.items()})
            try:
                packed.write(path, whole)
            finally:
                for stage in range(1, grid.stages):
                    channel.send(None, stage)
        elif grid.replica == 0:
            with grid.fatal():
                while (name := channel.receive(0).wait()) is not None:
                    channel._send(own.entries[name].read(), 0, remember=False).wait()


def _first_names(ties: Iterable[Tie]) -> dict[str, str]:
    return {name: tie.names[0] for tie in ties for name in tie.names[1:]}


def save_weights(grid: Grid, stage: nn.Module, ties: Sequence[Tie], path: Target) -> None:
    copies = _first_names(ties)
    with grid.agreement():
        own = contents_of(
            {name: tensor for name, tensor in checked_state(stage).items() if name not in copies}
        )
    _write(grid, path, own, copies)


def load_weights(grid: Grid, stage: nn.Module, ties: Sequence[Tie], path: Target, strict: bool) -> None:
    """Every rank reads its own part. None changes until all have."""
    own = list(stage.state_dict())
    others = {name for names in grid.gather(own) for name in names}.difference(own)
    # Under another stage's name, a tied weight is this stage's too.
    elsewhere: dict[str, str | None] = dict.fromkeys(others)
    for tie in ties:
        elsewhere.update(
            dict.fromkeys(others.intersection(tie.names), next((n for n in tie.names if n in own), None))
        )
    with grid.agreement():
        install = loading(stage, path, strict, torch.device("cpu"), elsewhere)
    with grid.fatal():
        install()


def _named(stage: nn.Module, optimizer: Any) -> list[list[tuple[str, torch.Tensor]]]:
    if not isinstance(getattr(optimizer, "param_groups", None), list):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    names = {id(parameter): name for name, parameter in stage.named_parameters()}
    if any(id(p) not in names for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            "the optimizer holds a parameter that is not this rank's: make it from pipe.parameters()"
        )
    return [[(names[id(p)], p) for p in group["params"]] for group in optimizer.param_groups]


def save_optimizer(grid: Grid, stage: nn.Module, ties: Sequence[Tie], optimizer: Any, path: Target) -> None:
    index, tensors = {}, {}
    first_names = _first_names(ties)
    counted = {tie.names[0] for tie in ties if tie.stages[0] != grid.stage}
    with grid.agreement():
        groups, stored = _named(stage, optimizer), optimizer.state_dict()
        for named, group in zip(groups, stored["param_groups"]):
            settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for (name, parameter), key in zip(named, group["params"]):
                if (name := first_names.get(name, name)) not in counted:
                    tree, own = trees.flatten(
                        (tuple(parameter.shape), settings, stored["state"].get(key, {}))
                    )
                    index[name] = [tree, len(own)]
                    tensors.update({f"{name}/{number}": tensor for number, tensor in enumerate(own)})
        own_contents = contents_of(tensors)
    index = grid.fold(index if grid.replica == 0 else {}, dict.__or__)
    if grid.rank == 0:
        text = json.dumps(
            {"version": _FORMAT_VERSION, "class": type(optimizer).__name__, "parameters": index}
        )
        own_contents.entries.update(
            contents_of({_INDEX: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}).entries
        )
    _write(grid, path, own_contents, {})


def load_optimizer(grid: Grid, stage: nn.Module, ties: Sequence[Tie], optimizer: Any, path: Target) -> None:
    aliases = {name: tie.names for tie in ties for name in tie.names}
    path = Path(path)
    with grid.agreement(), container.opened(path) as file:
        groups, state = _named(stage, optimizer), optimizer.state_dict() | {"state": {}}
        contents = packed.contents_in(file, path)
        index = _index(contents, path, type(optimizer).__name__)
        for named, group in zip(groups, state["param_groups"]):
            for place, ((name, parameter), key) in enumerate(zip(named, group["params"])):
                known = next((alias for alias in aliases.get(name, (name,)) if alias in index), None)
                if known is None:
                    raise container.unreadable(path, f"it has no optimizer state for {name!r}")
                shape, settings, own = _stored(contents, path, known, index[known])
                if shape != tuple(parameter.shape):
                    raise container.unreadable(
                        path, f"{name!r} has shape {shape} there, not {tuple(parameter.shape)}"
                    )
                if place and repr(settings) != repr({setting: group.get(setting) for setting in settings}):
                    raise container.unreadable(path, f"{name!r} and {named[0][0]!r} were in different groups")
                group.update(settings)
                if own:
                    state["state"][key] = own
    with grid.fatal():
        optimizer.load_state_dict(state)


def _index(contents: Contents, path: Path, kind: str) -> dict[str, Any]:
    if _INDEX not in contents.entries:
        raise container.unreadable(path, "save_optimizer did not write it")
    try:
        stored = json.loads(bytes(container.raw_bytes(contents.entries[_INDEX].read())))
    except (json.JSONDecodeError, UnicodeError, RecursionError):
        stored = None
    check_version(stored, _FORMAT_VERSION, "pipeline's optimizer")
    if stored.get("class") != kind or not isinstance(stored.get("parameters"), dict):
        raise container.unreadable(path, f"it holds the state of {stored.get('class')!r}, not of {kind!r}")
    return stored["parameters"]


def _stored(contents: Contents, path: Path, name: str, description: Any) -> tuple[Any, Any, Any]:
    match description:
        case [tree, int(count)] if count <= len(contents.entries) + len(contents.ties):
            keys = [contents.ties.get(f"{name}/{number}", f"{name}/{number}") for number in range(count)]
            if contents.entries.keys() >= set(keys):
                match trees.unflatten(tree, [contents.entries[key].read() for key in keys]):
                    case (tuple(shape), dict(settings), dict(state)) if "params" not in settings:
                        return shape, settings, state
    raise container.unreadable(path, f"it is damaged: the state of {name!r} is incomplete")
