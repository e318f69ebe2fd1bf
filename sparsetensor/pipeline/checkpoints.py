"""Saving and loading a pipeline's weights and optimizer state, each as one file that fits any grid.

The four public functions are collectives.
"""

import json
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ..base.formats import check_version
from ..checkpoint.loading import prepare_load
from ..checkpoint.saving import storable_state
from ..files import container, packed
from ..files.container import Spec
from ..files.contents import Contents, Entry, contents_of
from .grid import Grid
from .p2p import trees
from .p2p.decoder import DTYPE_NAMES
from .ties import Tie

_FORMAT_VERSION = 1
_INDEX = "optimizer.json"

FilePath = str | os.PathLike[str]


class _StoredState(NamedTuple):
    """What the file holds for one parameter: its shape, its group's settings and its own state."""

    shape: tuple[int, ...]
    settings: dict[str, object]
    state: dict[str, object]


def _write(grid: Grid, path: FilePath, own: Contents, ties: Mapping[str, str]) -> None:
    """Have rank 0 write all stages' contents, fetching the other stages' tensors one at a time.

    `ties` maps further names, whose tensors no stage has listed, to their first names. This is a collective.
    """
    channel = grid.channel
    facts = {name: (str(e.spec.dtype), e.spec.shape, e.nnz) for name, e in own.entries.items()}
    stages = grid.all_gather((facts, own.ties) if grid.replica == 0 else ({}, {}))[: grid.stages]

    def fetch(name: str, stage: int) -> torch.Tensor:
        with grid.closing_on_error():
            channel.send(name, stage)
            return channel.receive(stage).wait()

    with grid.agreement():
        if grid.rank == 0:
            whole = Contents({}, {})
            for stage, (entries, own_ties) in enumerate(stages):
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
            with grid.closing_on_error():
                while (name := channel.receive(0).wait()) is not None:
                    channel._send(own.entries[name].read(), 0, cache_masks=False).wait()


def _first_names(ties: Iterable[Tie]) -> dict[str, str]:
    """Map each further name of a tied parameter to its first name."""
    return {name: tie.names[0] for tie in ties for name in tie.names[1:]}


def save_weights(grid: Grid, stage: nn.Module, ties: Sequence[Tie], path: FilePath) -> None:
    """Write the whole model's state dict as an ordinary packed checkpoint."""
    copies = _first_names(ties)
    with grid.agreement():
        own = contents_of(
            {name: tensor for name, tensor in storable_state(stage).items() if name not in copies}
        )
    _write(grid, path, own, copies)


def load_weights(grid: Grid, stage: nn.Module, ties: Sequence[Tie], path: FilePath, *, strict: bool) -> None:
    """Read this stage's part of a checkpoint. No rank changes until all have read and checked theirs."""
    own = list(stage.state_dict())
    others = {name for names in grid.all_gather(own) for name in names}.difference(own)
    # Under another stage's name, a tied weight is this stage's too.
    elsewhere: dict[str, str | None] = dict.fromkeys(others)
    for tie in ties:
        elsewhere.update(
            dict.fromkeys(others.intersection(tie.names), next((n for n in tie.names if n in own), None))
        )
    with grid.agreement():
        install = prepare_load(stage, path, strict=strict, device=torch.device("cpu"), elsewhere=elsewhere)
    with grid.closing_on_error():
        install()


def _named_groups(stage: nn.Module, optimizer: Optimizer) -> list[list[tuple[str, torch.Tensor]]]:
    """Return each of the optimizer's groups as a list of names and parameters, which must be the stage's."""
    if not isinstance(getattr(optimizer, "param_groups", None), list):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    names = {id(parameter): name for name, parameter in stage.named_parameters()}
    if any(id(p) not in names for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            "the optimizer holds a parameter that is not this rank's: make it from pipe.parameters()"
        )
    return [[(names[id(p)], p) for p in group["params"]] for group in optimizer.param_groups]


def save_optimizer(
    grid: Grid, stage: nn.Module, ties: Sequence[Tie], optimizer: Optimizer, path: FilePath
) -> None:
    """Write every parameter's optimizer state and settings under its name, and a tied parameter's once."""
    index: dict[str, object] = {}
    tensors: dict[str, torch.Tensor] = {}
    first_names = _first_names(ties)
    stored_elsewhere = {tie.names[0] for tie in ties if tie.stages[0] != grid.stage}
    with grid.agreement():
        groups, stored = _named_groups(stage, optimizer), optimizer.state_dict()
        for named, group in zip(groups, stored["param_groups"]):
            settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for (name, parameter), key in zip(named, group["params"]):
                if (name := first_names.get(name, name)) not in stored_elsewhere:
                    tree, own = trees.flatten(
                        (tuple(parameter.shape), settings, stored["state"].get(key, {}))
                    )
                    index[name] = [tree, len(own)]
                    tensors.update({f"{name}/{number}": tensor for number, tensor in enumerate(own)})
        own_contents = contents_of(tensors)
    index = grid.reduce(index if grid.replica == 0 else {}, operator.or_)
    if grid.rank == 0:
        text = json.dumps(
            {"version": _FORMAT_VERSION, "class": type(optimizer).__name__, "parameters": index}
        )
        own_contents.entries.update(
            contents_of({_INDEX: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}).entries
        )
    _write(grid, path, own_contents, ties={})


def load_optimizer(
    grid: Grid, stage: nn.Module, ties: Sequence[Tie], optimizer: Optimizer, path: FilePath
) -> None:
    """Read the state of this stage's parameters. No rank changes until all have read and checked theirs."""
    aliases = {name: tie.names for tie in ties for name in tie.names}
    path = Path(path)
    with grid.agreement(), container.opened(path) as file:
        groups, state = _named_groups(stage, optimizer), optimizer.state_dict()
        state = {**state, "state": {}}
        contents = packed.contents_in(file, path)
        index = _read_index(contents, path, type(optimizer).__name__)
        for named, group in zip(groups, state["param_groups"]):
            for place, ((name, parameter), key) in enumerate(zip(named, group["params"])):
                known = next((alias for alias in aliases.get(name, (name,)) if alias in index), None)
                if known is None:
                    raise container.unreadable_error(path, f"it has no optimizer state for {name!r}")
                shape, settings, own = _read_state(contents, path, known, index[known])
                if shape != tuple(parameter.shape):
                    raise container.unreadable_error(
                        path, f"{name!r} has shape {shape} there, not {tuple(parameter.shape)}"
                    )
                if place and repr(settings) != repr({setting: group.get(setting) for setting in settings}):
                    first_name, _ = named[0]
                    raise container.unreadable_error(
                        path, f"{name!r} and {first_name!r} were in different groups"
                    )
                group.update(settings)
                if own:
                    state["state"][key] = own
    with grid.closing_on_error():
        optimizer.load_state_dict(state)


def _read_index(contents: Contents, path: Path, kind: str) -> dict[str, object]:
    """Return the description of each parameter's state, if an optimizer of the class `kind` wrote them."""
    if _INDEX not in contents.entries:
        raise container.unreadable_error(path, "save_optimizer did not write it")
    try:
        stored = json.loads(bytes(container.raw_bytes(contents.entries[_INDEX].read())))
    except (json.JSONDecodeError, UnicodeError, RecursionError):
        stored = None
    check_version(stored, _FORMAT_VERSION, "pipeline's optimizer")
    if stored.get("class") != kind or not isinstance(stored.get("parameters"), dict):
        raise container.unreadable_error(
            path, f"it holds the state of {stored.get('class')!r}, not of {kind!r}"
        )
    return stored["parameters"]


def _read_state(contents: Contents, path: Path, name: str, description: object) -> _StoredState:
    """Read one parameter's state by its description in the index, which is a tree and a count of tensors."""
    match description:
        case [tree, int(count)] if count <= len(contents.entries) + len(contents.ties):
            keys = [contents.ties.get(f"{name}/{number}", f"{name}/{number}") for number in range(count)]
            if contents.entries.keys() >= set(keys):
                match trees.unflatten(tree, [contents.entries[key].read() for key in keys]):
                    case (tuple(shape), dict(settings), dict(state)) if "params" not in settings:
                        return _StoredState(shape, settings, state)
    raise container.unreadable_error(path, f"it is damaged: the state of {name!r} is incomplete")
