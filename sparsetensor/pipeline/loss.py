"""The loss that `Pipeline.step` returns, whose backward pass has already run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..compat.torch_private import map_instances, no_torch_function


class FinishedLoss(torch.Tensor):
    """A tensor whose `backward` raises a helpful error. In every other call it acts as a plain tensor."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in (torch.Tensor.backward, torch.autograd.backward):
            raise RuntimeError(
                "Pipeline.step has already run the backward pass, and the gradients are in .grad: "
                "remove loss.backward(), and call optimizer.step() next"
            )
        with no_torch_function():
            args, kwargs = map_instances(cls, torch.Tensor.detach, (args, kwargs or {}))
        return func(*args, **kwargs)
