"""Saving and loading a pipeline's weights and optimizer state.

Each is one file, which can be loaded with any number of stages, replicas and shards. The four public
functions are collectives.
"""

import json
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ..base.formats import check_version
from ..checkpoint.loading import prepare_load
from ..checkpoint.saving import storable_state
from ..files import container, packed
from ..files.contents import Contents, contents_of
from ..model import sharded
from ..model.flat_state import MASK_DIGEST_KEY
from .gathering import write_on_first_rank
from .grid import Grid
from .p2p import trees
from .ties import Tie

_FORMAT_VERSION = 1
_INDEX = "optimizer.json"

FilePath = str | os.PathLike[str]


class _StoredState(NamedTuple):
    """What the file holds for one parameter: its shape, its group's settings and its own state."""

    shape: tuple[int, ...]
    settings: dict[str, object]
    state: dict[str, object]


def _first_names(ties: Iterable[Tie]) -> dict[str, str]:
    """Map each alias of a tied parameter to the parameter's first name."""
    return {name: tie.names[0] for tie in ties for name in tie.names[1:]}


def write_weights(
    grid: Grid, stage: nn.Module, ties: Sequence[Tie], write: Callable[[Contents], None]
) -> None:
    """Have rank 0 call `write` with the contents of the whole model's state dict."""
    first_names = _first_names(ties)
    with grid.agreement():
        state = stage.state_dict(keep_vars=True)
        storable_state(stage, {name: sharded.local_part(value) for name, value in state.items()})
    write_on_first_rank(
        grid, {name: t for name, t in state.items() if name not in first_names}, first_names, write
    )


def load_weights(grid: Grid, stage: nn.Module, ties: Sequence[Tie], path: FilePath, *, strict: bool) -> None:
    """Load this stage's part of a checkpoint. No rank changes until all have validated their parts."""
    own = list(stage.state_dict())
    others = {name for names in grid.all_gather(own) for name in names}.difference(own)
    # A tied weight that is stored under another stage's name must be loaded by this stage too.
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
    """Return each of the optimizer's groups as (name, parameter) pairs. All must belong to the stage."""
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
    """Write each parameter's optimizer state and settings by name. A tied parameter is written once."""
    index: dict[str, object] = {}
    tensors: dict[str, torch.Tensor] = {}
    first_names, unshared = _first_names(ties), set[str]()
    stored_elsewhere = {tie.names[0] for tie in ties if tie.stages[0] != grid.stage}
    with grid.agreement():
        groups, stored = _named_groups(stage, optimizer), optimizer.state_dict()
        for named, group in zip(groups, stored["param_groups"]):
            settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for (name, parameter), key in zip(named, group["params"]):
                if (name := first_names.get(name, name)) not in stored_elsewhere:
                    state = stored["state"].get(key, {})
                    # A shard's quantized state cannot be joined to the other shards', so each has its own
                    # name.
                    if is_own := sharded.is_shard(parameter) and MASK_DIGEST_KEY in state:
                        name = f"{name}@{grid.shard}"
                    tree, own = trees.flatten((tuple(parameter.shape), settings, state))
                    index[name] = [tree, len(own)]
                    numbered = {f"{name}/{number}": tensor for number, tensor in enumerate(own)}
                    tensors |= numbered
                    unshared.update(numbered if is_own else ())
    index = grid.reduce(index if grid.replica == 0 else {}, operator.or_)
    text = json.dumps({"version": _FORMAT_VERSION, "class": type(optimizer).__name__, "parameters": index})

    def write(contents: Contents) -> None:
        own = contents_of({_INDEX: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)})
        packed.write(path, Contents(contents.entries | own.entries, contents.ties))

    write_on_first_rank(grid, tensors, {}, write, unshared=unshared)


def load_optimizer(
    grid: Grid, stage: nn.Module, ties: Sequence[Tie], optimizer: Optimizer, path: FilePath
) -> None:
    """Load the state of this stage's parameters. No rank changes until all have validated theirs."""
    aliases = {name: tie.names for tie in ties for name in tie.names}
    path = Path(path)
    with grid.agreement(), container.opened(path) as file:
        groups, state = _named_groups(stage, optimizer), optimizer.state_dict()
        state = {**state, "state": {}}
        contents = packed.contents_in(file, path)
        index = _read_index(contents, path, type(optimizer).__name__)
        for named, group in zip(groups, state["param_groups"]):
            for place, ((name, parameter), key) in enumerate(zip(named, group["params"])):
                names = (
                    alias + end for alias in aliases.get(name, (name,)) for end in ("", f"@{grid.shard}")
                )
                known = next((one for one in names if one in index), None)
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
                        path,
                        f"{name!r} and {first_name!r} were saved in different groups, with different "
                        "settings, but this optimizer has them in one parameter group",
                    )
                group.update(settings)
                if own:
                    state["state"][key] = {
                        name: _spread_like(parameter, value) for name, value in own.items()
                    }
    with grid.closing_on_error():
        optimizer.load_state_dict(state)


def _spread_like(parameter: torch.Tensor, value: object) -> object:
    """Shard a per-entry state tensor like its parameter, as a DTensor. Return other state unchanged."""
    if sharded.is_shard(parameter) and isinstance(value, torch.Tensor) and value.shape == parameter.shape:
        return sharded.spread_like(parameter, sharded.own_part(parameter, value))
    return value


def _read_index(contents: Contents, path: Path, kind: str) -> dict[str, object]:
    """Return the description of each parameter's state. Raise unless the optimizer's class is `kind`."""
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
