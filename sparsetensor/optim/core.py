"""The base of `OnValues` and `HostOffload`, which run an inner optimizer on flat values."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ..base.formats import check_version
from ..model.flat_state import MASK_DIGEST_KEY, InnerParameter, State
from ..tensor import SparseTensor, raw
from . import trial
from .trial import options_of

Loss = TypeVar("Loss")
Group = dict[str, Any]
_FORMAT_VERSION = 1


class StepResult(NamedTuple):
    """The results of one step of the inner optimizer, apart from the updated values.

    Attributes:
        states: the state of each inner parameter, by its tensor.
        options: for each group, the options that the optimizer has changed, such as a step count.
        counters: the state that belongs to no parameter, which some optimizers store under a string key.
        optimizer: the inner optimizer, which holds no tensors now.
    """

    states: dict[torch.Tensor, State]
    options: list[Group]
    counters: dict[str, Any]
    optimizer: Optimizer


class WrappingOptimizer(Optimizer):
    """Holds the model's own parameters and their state, and has an inner optimizer do the arithmetic.

    A subclass implements `_update`, which makes inner parameters and passes them to `_step_inner`.
    """

    # The attributes that a pickle stores, in addition to the attributes of `Optimizer`.
    _PICKLED: ClassVar[tuple[str, ...]] = ("_optimizer", "_options")

    def __init__(self, params: ParamsT, optimizer: type[Optimizer], options: dict[str, Any]) -> None:
        if not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
            found = "an instance" if isinstance(optimizer, Optimizer) else f"{optimizer!r:.60}"
            raise TypeError(
                f"{self._name} takes an optimizer's class, such as torch.optim.AdamW, not {found}"
            )
        self._optimizer, self._options = optimizer, options
        super().__init__(params, self._sample_optimizer().defaults)

    def _sample_optimizer(self) -> Optimizer:
        """Return an inner optimizer over a dummy parameter, from which its settings can be read."""
        return self._optimizer([torch.nn.Parameter(torch.zeros(1, 1, device="cpu"))], **self._options)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._PICKLED}

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, as for any optimizer.

        Args:
            param_group: the parameters under "params", with any options of their own.

        Raises:
            TypeError: if this optimizer cannot step a parameter, such as a part of a larger tensor.
            ValueError: if the optimizer is not elementwise under these options.
        """
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # A group that is refused must not stay.
        for parameter in group["params"]:
            self._check_parameter(parameter)
        if any(one is group for one in trial.distinct([*self.param_groups, group])):
            device = self._state_device(group["params"][0])
            trial.check_elementwise(self._optimizer, self._options, group, device, self._trial_mode())
        self.param_groups.append(group)

    def state_dict(self) -> dict[str, Any]:
        """Return the usual state dict, with a format version."""
        return super().state_dict() | {"version": _FORMAT_VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a stored state. Unlike in torch's optimizers, the state keeps its dtypes.

        Args:
            state_dict: what `state_dict` returned, on this class or on one of torch's own optimizers.

        Raises:
            ValueError: if the state does not fit the parameters, or has a newer format.
        """
        check_version({"version": _FORMAT_VERSION} | state_dict, _FORMAT_VERSION, self._name)
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        owners = dict(zip(keys, (parameter for group in self.param_groups for parameter in group["params"])))
        loaded: defaultdict[Any, Any] = defaultdict(dict)
        for key, state in state_dict["state"].items():
            loaded[owners.get(key, key)] = (
                self._copy_loaded_state(state, owners[key]) if key in owners else state
            )
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        self.state = loaded
        for group in self.param_groups:
            # These kernels read the step count on the parameter's device.
            for parameter in group["params"] if group.get("fused") or group.get("capturable") else ():
                if isinstance(step := loaded.get(parameter, {}).get("step"), torch.Tensor):
                    loaded[parameter]["step"] = step.to(self._state_device(parameter))

    @torch.no_grad()
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:  # type: ignore[override]
        """Update the parameters.

        Args:
            closure: a function that computes the loss and the gradients. It is called first.

        Returns:
            What `closure` returned, or None without one.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._update()
        return loss

    def _update(self) -> None:
        raise NotImplementedError

    def _state_device(self, parameter: torch.Tensor) -> torch.device:
        return parameter.device

    def _trial_mode(self) -> trial.Mode:
        """Return how `trial.check_elementwise` creates this wrapper for its small test weights."""
        raise NotImplementedError

    def _check_parameter(self, parameter: torch.Tensor) -> None:
        if isinstance(parameter, SparseTensor) and not raw.covers_storage(parameter):
            raise TypeError(
                f"{self._name} takes whole packed parameters, and one is a part of a larger tensor"
            )

    def _copy_loaded_state(self, state: State, parameter: torch.Tensor) -> State:
        """Return a copy of one parameter's stored state, on the device where this optimizer keeps it."""

        def copied(key: str, value: object) -> object:
            if isinstance(value, dict):
                return {name: copied(name, inner) for name, inner in value.items()}
            if not isinstance(value, torch.Tensor):
                return copy.deepcopy(value)
            if MASK_DIGEST_KEY not in state and value.dim() and value.shape != parameter.shape:
                raise ValueError(
                    f"the state has shape {tuple(value.shape)}, not {tuple(parameter.shape)}: the optimizer "
                    "needs the parameters of the stored run, in the same groups and order"
                )
            # A step count stays on the CPU, since reading it from a GPU would synchronize.
            stays = key == "step" and value.is_cpu
            return value.to(value.device if stays else self._state_device(parameter), copy=True)

        return {key: copied(key, value) for key, value in state.items()}

    def _stored_counters(self) -> State:
        """Return the state that belongs to no parameter."""
        state: dict[Any, Any] = self.state
        return {key: value for key, value in state.items() if isinstance(key, str)}

    def _step_inner(
        self,
        groups: Sequence[tuple[Group, Sequence[InnerParameter]]],
        counters: State,
        optimizer: Optimizer | None = None,
    ) -> StepResult:
        """Run one step of an inner optimizer, from a copy of `counters`. The new state is not stored.

        Without `optimizer`, a new one is made, since some create their state only when they are constructed.
        """
        before = [options_of(group) for group, _ in groups]
        inner_groups = [
            _with_own_counters(options) | {"params": [inner.tensor for inner in members]}
            for options, (_, members) in zip(before, groups)
        ]
        inners = [inner for _, members in groups for inner in members]
        if optimizer is None:
            optimizer = self._optimizer(inner_groups, **self._options)
            trial.already_tried.add(optimizer)
        else:
            optimizer.param_groups, optimizer.state = [], defaultdict(dict)
            for group in inner_groups:
                optimizer.add_param_group(group)
        state: dict[Any, Any] = optimizer.state
        state.update(copy.deepcopy(counters))
        state.update({inner.tensor: inner.state for inner in inners if inner.state})
        for options, group in zip(before, optimizer.param_groups):
            options["lr"] = group.get("lr")  # torchao's tensor must not replace the user's float.
        optimizer.step()
        changed = [
            {key: value for key, value in options_of(group).items() if value is not options.get(key)}
            for options, group in zip(before, optimizer.param_groups)
        ]
        for group in optimizer.param_groups:
            group["params"] = []  # The inner parameters hold gradients, which `zero_grad` must free.
        states = {inner.tensor: state.pop(inner.tensor, {}) for inner in inners}
        return StepResult(states, changed, dict(state), optimizer)


def _with_own_counters(options: Group) -> Group:
    """Copy the tensors that an optimizer may advance in place, so that all buckets start alike."""
    return {k: v.clone() if isinstance(v, torch.Tensor) and k != "lr" else v for k, v in options.items()}
