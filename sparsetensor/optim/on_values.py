"""`OnValues`, which hands any elementwise optimizer the flat kept values of packed parameters."""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ..base.formats import check_version
from ..model.sharded import has_packed_part
from ..tensor import SparseTensor, raw
from ..tensor.guards.resuming import FITS_ONE_MASK, adopt_loaded_state
from . import flat_state, trial
from .wrapping import Loss, loss_from, options_of, parameters_by_key, sample_of

_FORMAT_VERSION = 1


class OnValues(Optimizer):
    """Runs an optimizer on the flat kept values, so that an 8-bit one keeps state for those alone.

    `param_groups` hold the model's own parameters, so schedulers, clipping, GradScaler and DDP work as
    usual. Dense parameters reach the optimizer as they are.

    Args:
        params: parameters or parameter groups.
        optimizer: an optimizer's class, such as `bitsandbytes.optim.AdamW8bit`.
        **options: the arguments of `optimizer`, such as `lr`.

    Raises:
        TypeError: if `optimizer` is an instance, or a packed parameter is sharded or is part of a tensor.
        ValueError: if the optimizer is not elementwise, as Adafactor and Muon are not.

    Example:
        >>> layer = st.sparsify(nn.Linear(4, 4), {"weight": torch.eye(4)})
        >>> optimizer = st.optim.OnValues(layer.parameters(), torch.optim.AdamW, lr=1e-3)
        >>> layer(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> optimizer.state[layer.weight]["exp_avg"].nnz
        4
    """

    def __init__(self, params: ParamsT, optimizer: type[Optimizer], **options: Any) -> None:
        sample = sample_of(optimizer, options, "OnValues")
        self._optimizer, self._options = optimizer, options
        self._block_size: int | None = getattr(sample, "block_size", None)  # torchao's optimizers have one.
        self._inner: Optimizer | None = None
        super().__init__(params, sample.defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, as for any optimizer.

        Args:
            param_group: the parameters under "params", with any options of their own.

        Raises:
            TypeError: if a packed parameter is a part of a larger tensor.
            ValueError: if the optimizer is not elementwise under these options.
        """
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        if any(isinstance(p, SparseTensor) and not raw.is_whole(p) for p in group["params"]):
            raise TypeError("OnValues takes whole packed parameters, and one is a part of a larger tensor")
        if any(map(has_packed_part, group["params"])):
            raise TypeError(
                "OnValues cannot step shards under tensor parallelism: use one of torch's optimizers"
            )
        if group["params"]:
            mode = trial.Mode("OnValues", partial(OnValues, optimizer=self._optimizer, **self._options))
            trial.check_elementwise(self._optimizer, self._options, group, group["params"][0].device, mode)
        self.param_groups.append(group)

    def __getstate__(self) -> dict[str, Any]:
        names = ("_optimizer", "_options", "_block_size")
        return super().__getstate__() | {name: getattr(self, name) for name in names} | {"_inner": None}

    def state_dict(self) -> dict[str, Any]:
        """Return the usual state dict, with a format version."""
        return super().state_dict() | {"version": _FORMAT_VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a stored state. It goes to the parameters' devices, and keeps its dtypes.

        Args:
            state_dict: what `state_dict` returned, on an OnValues or on one of torch's own optimizers.

        Raises:
            ValueError: if the state does not fit the parameters, or has a newer format.
        """
        check_version({"version": _FORMAT_VERSION} | state_dict, _FORMAT_VERSION, "OnValues")
        owners = parameters_by_key(self, state_dict)
        loaded: defaultdict[Any, Any] = defaultdict(dict)
        for key, state in state_dict["state"].items():
            loaded[owners.get(key, key)] = _for_parameter(state, owners[key]) if key in owners else state
        before = {"state": self.state, "param_groups": self.param_groups}
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        self.state = loaded
        adopt_loaded_state(self, before)

    @torch.no_grad()
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:  # type: ignore[override]
        """Update the parameters.

        Args:
            closure: a function that computes the loss and the gradients. It is called first.

        Returns:
            What `closure` returned, or None without one.

        Raises:
            MaskError: a mask has changed under quantized state. Nothing has been updated.
        """
        loss = loss_from(closure)
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for parameter in parameters:
            flat_state.check_fits(parameter, self.state.get(parameter, {}))
        pieces = {p: flat_state.as_pieces(p, self.state.get(p, {}), self._block_size) for p in parameters}
        inner = self._inner_over(pieces)
        options_before = [dict(group) for group in inner.param_groups]
        inner.step()
        for group, before, after in zip(self.param_groups, options_before, inner.param_groups):
            group.update(
                {key: value for key, value in options_of(after).items() if value is not before.get(key)}
            )
            after["params"] = []  # The pieces hold the gradients, which `zero_grad` must be able to free.
        for parameter, own in pieces.items():
            stepped = [piece._replace(state=inner.state.pop(piece.tensor, {})) for piece in own]
            if state := flat_state.from_pieces(parameter, stepped):
                self.state[parameter] = state
        self.state.update(inner.state)  # Some optimizers keep a counter under a name.
        written = [p for p in parameters if isinstance(p, SparseTensor) and p.grad is not None]
        for parameter in written:
            raw.background(parameter).zero_()
        torch.autograd.graph.increment_version(written)
        return loss

    def _inner_over(self, pieces: dict[torch.Tensor, list[flat_state.Piece]]) -> Optimizer:
        """Return the optimizer, with these pieces for parameters, their state, and the groups' options."""
        groups = [
            options_of(group) | {"params": [piece.tensor for p in group["params"] for piece in pieces[p]]}
            for group in self.param_groups
        ]
        if self._inner is None:
            self._inner = self._optimizer(groups, **self._options)
            trial.already_tried.add(self._inner)
        else:
            self._inner.param_groups, self._inner.state = [], defaultdict(dict)
            for group in groups:
                self._inner.add_param_group(group)
        self._inner.state.update({key: value for key, value in self.state.items() if isinstance(key, str)})
        self._inner.state.update({tensor: state for own in pieces.values() for tensor, state in own if state})
        return self._inner


def _for_parameter(state: dict[str, Any], parameter: torch.Tensor) -> dict[str, Any]:
    """Return a copy of one parameter's stored state, on its device."""

    def copied(key: str, value: object) -> object:
        if isinstance(value, dict):
            return {name: copied(name, inner) for name, inner in value.items()}
        if not isinstance(value, torch.Tensor):
            return copy.deepcopy(value)
        if FITS_ONE_MASK not in state and value.dim() and value.shape != parameter.shape:
            raise ValueError(
                f"the state has shape {tuple(value.shape)}, not {tuple(parameter.shape)}: the optimizer "
                "needs the parameters of the stored run, in the same groups and order"
            )
        # An optimizer that reads its count on the host would wait for the device.
        return value.to(value.device if key == "step" else parameter.device, copy=True)

    return {key: copied(key, value) for key, value in state.items()}
