"""`OnValues`, which hands any elementwise optimizer the flat kept values of packed parameters."""

import math
from functools import cached_property, partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ..model import flat_state
from ..model.flat_state import InnerParameter
from ..model.sharded import has_packed_part, is_shard, local_part
from ..tensor import SparseTensor, raw
from ..tensor.guards.resuming import adopt_loaded_state
from . import rounding, trial
from .core import Group, WrappingOptimizer

# Parameters with about this many entries in all are copied to float32 and stepped together.
_BUCKET_SIZE = 2**21
# The parameters that are stepped together, by the number of their group.
_Bucket = dict[int, list[torch.Tensor]]


class OnValues(WrappingOptimizer):
    """Runs an optimizer on the flat kept values. Use it for 16-bit weights, and for 8-bit optimizers.

    16-bit weights are stepped in float32, a few at a time, and are rounded back stochastically. Updates that
    are smaller than a rounding step therefore count, and no master copy is kept. An 8-bit optimizer keeps
    state only for the kept values, and that state follows a pruner's masks.

    `param_groups` hold the model's own parameters, so schedulers, clipping, GradScaler and DDP work as usual.
    The parameters may be dense or packed, and may be sharded by FSDP2 or tensor parallelism.

    Args:
        params: parameters or parameter groups.
        optimizer: an optimizer's class, such as `bitsandbytes.optim.AdamW8bit`.
        **options: the arguments of `optimizer`, such as `lr`.

    Raises:
        TypeError: if `optimizer` is an instance, or if a packed parameter views only a part of a larger one.
        ValueError: if the optimizer is not elementwise, as Adafactor and Muon are not.

    Example:
        >>> layer = st.sparsify(nn.Linear(4, 4), {"weight": torch.eye(4)})
        >>> optimizer = st.optim.OnValues(layer.parameters(), torch.optim.AdamW, lr=1e-3)
        >>> layer(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> optimizer.state[layer.weight]["exp_avg"].nnz
        4
    """

    _PICKLED = (*WrappingOptimizer._PICKLED, "_block_size")

    def __init__(self, params: ParamsT, optimizer: type[Optimizer], **options: Any) -> None:
        super().__init__(params, optimizer, options)
        # Only torchao's optimizers have a block size.
        self._block_size: int | None = getattr(self._sample_optimizer(), "block_size", None)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, as for any optimizer.

        Args:
            param_group: the parameters under "params", with any options of their own.
        """
        super().add_param_group(param_group)
        for finding in ("_bucket_size", "_can_step_parts"):  # The new group's options may change them.
            vars(self).pop(finding, None)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a saved state, keeping its dtypes.

        A packed parameter that has just loaded dense values takes the mask of its loaded optimizer state.

        Args:
            state_dict: what `state_dict` returned, on an OnValues or on one of torch's own optimizers.

        Raises:
            ValueError: if the state does not fit the parameters, or has a newer format.
        """
        before = {"state": self.state, "param_groups": self.param_groups}
        super().load_state_dict(state_dict)
        adopt_loaded_state(self, before)

    def _trial_mode(self) -> trial.Mode:
        return trial.Mode("OnValues", partial(OnValues, optimizer=self._optimizer, **self._options))

    def _update(self) -> None:
        for parameter in self._parameters():
            flat_state.check_fits(parameter, self.state.get(parameter, {}))
            if has_packed_part(parameter) and not self._can_step_parts:
                raise TypeError(
                    f"{self._optimizer.__name__} needs whole weights, as for their norms, so OnValues "
                    "cannot run it under tensor parallelism. Give it the model's parameters directly"
                )
        # Every bucket starts from the same counters and options, so the new ones are stored at the end.
        counters: dict[Any, Any] = {}
        options: dict[int, Group] = {}
        for number, bucket in enumerate(self._buckets()):
            counters, changed = self._step_bucket(number, bucket)
            options |= changed
        for index, group_options in options.items():
            self.param_groups[index].update(group_options)
        self.state.update(counters)

    def _step_bucket(self, number: int, bucket: _Bucket) -> tuple[dict[str, Any], dict[int, Group]]:
        """Step these parameters and store their state. Return the new counters and the changed options."""
        inners = {p: self._to_inner(p) for parameters in bucket.values() for p in parameters}
        wide = {p: list(map(rounding.widened, own)) for p, own in inners.items()}
        groups = [
            (self.param_groups[i], [one for p in some for one in wide[p]]) for i, some in bucket.items()
        ]
        idle = [_idle_end(p) for p in inners if p.grad is not None and _is_sharded_column(p)]
        stepped = self._step_inner(groups, self._stored_counters(), self._inner_optimizers.get(number))
        self._inner_optimizers[number] = stepped.optimizer
        for parameter, own in inners.items():
            updated = [
                inner._replace(
                    state=rounding.round_back(
                        inner, InnerParameter(copy, stepped.states[copy]), lambda: self._float32_keys
                    )
                )
                for inner, (copy, _) in zip(own, wide[parameter])
            ]
            state = updated[0].state
            if not is_shard(updated[0].tensor):
                # These attributes mark the optimizers of torchao and of bitsandbytes.
                quantizes = any(hasattr(stepped.optimizer, name) for name in ("block_size", "name2qmap"))
                state = flat_state.state_from_inner(parameter, updated, may_be_quantized=quantizes)
            if state:
                self.state[parameter] = state
            if parameter.grad is not None:
                if isinstance(local := local_part(parameter), SparseTensor):
                    raw.background(local).zero_()
                torch.autograd.graph.increment_version(parameter)
        for end, is_idle in idle:
            end.masked_fill_(is_idle, 0)
        return stepped.counters, dict(zip(bucket, stepped.options))

    def _to_inner(self, parameter: torch.Tensor) -> list[InnerParameter]:
        state = self.state.get(parameter, {})
        if is_shard(parameter) and not self._can_step_parts:
            return [InnerParameter(parameter, state)]  # A DTensor sums a norm over the ranks.
        return flat_state.to_inner(parameter, state, self._block_size)

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _buckets(self) -> list[_Bucket]:
        """Divide the parameters by their dense sizes, so that a new mask moves none to another bucket."""
        buckets: list[_Bucket] = [{}]
        size = 0
        for index, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                if size >= self._bucket_size:
                    buckets.append({})
                    size = 0
                buckets[-1].setdefault(index, []).append(parameter)
                size += parameter.numel()
        return buckets

    @cached_property
    def _inner_optimizers(self) -> dict[int, Optimizer]:
        """One optimizer for each bucket, since an optimizer may count its steps in an attribute."""
        return {}

    @cached_property
    def _bucket_size(self) -> float:
        """The size is unlimited without 16-bit parameters, or if the optimizer sums over all parameters."""
        has_16_bits = any(map(rounding.is_16_bit, self._parameters()))
        return _BUCKET_SIZE if has_16_bits and self._passes_trial_in_parts(self._block_size) else math.inf

    @cached_property
    def _can_step_parts(self) -> bool:
        """Whether each rank can step its own part of a weight, which LAMB's norms, for example, forbid."""
        return self._passes_trial_in_parts(trial.BUCKET_SIZE)

    @cached_property
    def _float32_keys(self) -> set[str]:
        return trial.float32_keys(self._optimizer, self._options, self._parameters()[0].device)

    def _passes_trial_in_parts(self, block_size: int | None) -> bool:
        """Return whether parameters may be stepped one by one, with their values cut at a block."""

        def make(groups: list[Group]) -> Optimizer:
            in_parts = OnValues(groups, self._optimizer, **self._options)
            in_parts._bucket_size, in_parts._block_size = 1, block_size
            return in_parts

        try:
            for group in trial.distinct(self.param_groups):
                device = group["params"][0].device
                trial.check_elementwise(self._optimizer, self._options, group, device, trial.Mode("", make))
        except ValueError:
            return False
        return True


def _is_sharded_column(parameter: torch.Tensor) -> bool:
    """Return whether the parameter has the form in which FSDP2 holds the values of a packed weight."""
    is_column = parameter.dim() > 1 and parameter.numel() == len(parameter)
    return is_column and is_shard(parameter) and not has_packed_part(parameter)


def _idle_end(parameter: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the last values of such a shard, and which of them are zero and have no gradient.

    The value of the pruned entries and FSDP2's padding are among those, and must stay zero. Quantized state
    may not hold an exact zero, and would then move them.
    """
    end, grad = (local_part(t)[-parameter.device_mesh.size() :] for t in (parameter, parameter.grad))
    return end, (end == 0) & (grad == 0)
