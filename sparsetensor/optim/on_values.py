"""`OnValues`, which hands any elementwise optimizer the flat kept values of packed parameters."""

from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ..tensor import SparseTensor, raw
from ..tensor.guards.resuming import adopt_loaded_state
from . import flat_state, trial
from .core import WrappingOptimizer


class OnValues(WrappingOptimizer):
    """Runs an optimizer on the flat kept values, so that an 8-bit optimizer keeps state only for them.

    `param_groups` hold the model's own parameters, so schedulers, clipping, GradScaler and DDP work as usual.
    Dense parameters are passed to the optimizer unchanged. Quantized state cannot be converted to a new mask.
    If a mask changes under such state, `step` raises MaskError and updates nothing.

    Args:
        params: parameters or parameter groups.
        optimizer: an optimizer's class, such as `bitsandbytes.optim.AdamW8bit`.
        **options: the arguments of `optimizer`, such as `lr`.

    Raises:
        TypeError: if `optimizer` is an instance, or if a packed parameter is sharded or views only a part of
            a larger packed tensor.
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
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for parameter in parameters:
            flat_state.check_fits(parameter, self.state.get(parameter, {}))
        inners = {p: flat_state.to_inner(p, self.state.get(p, {}), self._block_size) for p in parameters}
        groups = [(group, [one for p in group["params"] for one in inners[p]]) for group in self.param_groups]
        stepped = self._step_inner(groups, self._stored_counters())
        for group, options in zip(self.param_groups, stepped.options):
            group.update(options)
        for parameter, own in inners.items():
            updated = [inner._replace(state=stepped.states[inner.tensor]) for inner in own]
            if state := flat_state.state_from_inner(parameter, updated):
                self.state[parameter] = state
        self.state.update(stepped.counters)  # type: ignore[arg-type]
        written = [p for p in parameters if isinstance(p, SparseTensor) and p.grad is not None]
        for parameter in written:
            raw.background(parameter).zero_()
        torch.autograd.graph.increment_version(written)
