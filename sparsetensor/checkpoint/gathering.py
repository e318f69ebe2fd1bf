"""Writing a sharded model from rank 0, for which all ranks gather one tensor at a time."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from ..files.contents import Contents, contents_of
from ..model import bare_values, sharded
from ..model.weight import Weight
from ..tensor import SparseTensor

# A function like `contents_of`.
Describer = Callable[[Mapping[str, torch.Tensor]], Contents]
# Rank 0 broadcasts the number of each weight that it wants to read, and at the end one of these.
_WRITTEN, _FAILED = -1, -2


def write_on_first_rank(
    model: nn.Module, write: Callable[[dict[str, torch.Tensor], Describer], None]
) -> None:
    """Call `write` on rank 0. Every rank must call this, and every rank raises if `write` does.

    Args:
        model: a sharded model.
        write: gets the state dict, with a stand-in for each sharded parameter, and a function to use in place
            of `contents_of`. That function describes a stand-in by an entry that gathers the real weight.
    """
    by_id, state = sharded.weights_by_id(model), model.state_dict(keep_vars=True)
    weights = list(
        {id(value): by_id[id(value)] for value in state.values() if sharded.is_shard(value)}.values()
    )
    if any(weight.parameter.is_meta for weight in weights):
        raise ValueError("the model is on the meta device: call sparsetensor.distributed.materialize first")
    stand_ins = {id(weight.parameter): weight.stand_in() for weight in weights}
    numbers = {stand_in.data_ptr(): number for number, stand_in in enumerate(stand_ins.values())}
    kept_counts = [_kept_count(weight) for weight in weights]

    def broadcast(request: int = 0) -> int:
        dist.broadcast(message := torch.tensor(request, device=weights[0].device), 0)
        return int(message)

    def read(number: int) -> torch.Tensor:
        return weights[broadcast(number)].gathered().detach().cpu()

    def describe(tensors: Mapping[str, torch.Tensor]) -> Contents:
        contents = contents_of(tensors)
        for name, entry in contents.entries.items():
            if (number := numbers.get(tensors[name].data_ptr())) is not None and tensors[name].numel():
                contents.entries[name] = entry._replace(nnz=kept_counts[number], read=partial(read, number))
        return contents

    if dist.get_rank() == 0:
        outcome = _FAILED
        try:
            stored = {name: value for name, value in state.items() if not bare_values.is_digest(name)}
            write({name: stand_ins.get(id(value), value) for name, value in stored.items()}, describe)
            outcome = _WRITTEN
        finally:
            broadcast(outcome)
        return
    while (request := broadcast()) >= 0:
        weights[request].gathered()
    if request == _FAILED:
        raise RuntimeError("rank 0 could not write the checkpoint: see its error")


def _kept_count(weight: Weight) -> int | None:
    """Return how many entries a packed weight keeps, which a file's header needs. This is a collective."""
    whole = weight.gathered() if weight.is_packed else None
    return whole.nnz if isinstance(whole, SparseTensor) else None
