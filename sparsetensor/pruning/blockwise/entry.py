"""The entry point of `prune`, which checks the arguments, makes a plan and carries it out."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeVar

import torch
from torch import nn

from ...base.arguments import check_choice, check_count
from ...model.distributed_module import DistributedModule
from ..model_state import evaluating, preserve_rng, unwrapped, without_hub_kernels
from ..sparsities import NOfM, parse_sparsity
from ..weights import Selectors, prunable_weights
from ..wide_products import wide_products
from .journal import Journal
from .memory import check_memory
from .one_block import METHODS
from .plan import PruningPlan, check_plan, make_plan
from .replay import without_caches
from .walk import BlockwisePruning

Model = TypeVar("Model", bound=nn.Module)


def prune(
    model: Model,
    sparsity: float | str,
    batches: Iterable[object],
    *,
    method: Literal["admm", "sparsegpt", "wanda", "magnitude"] = "admm",
    tune: int = 2,
    budget: Literal["uniform", "owl"] = "uniform",
    include: Selectors = None,
    exclude: Selectors = None,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> Model:
    """Choose a trained model's mask, repair the kept weights and pack them, in place, and return the model.

    It works on one block at a time. After an error or Ctrl-C, each block is either finished or untouched.

    Args:
        model: a dense or packed model, before DDP or `torch.compile` wraps it. It is run in eval mode.
        sparsity: the fraction to prune, from 0 to 1, or "n:m", such as "2:4", to keep n of every m inputs.
        batches: a list or loader of typical inputs, such as 32 rows of 512 tokens. A dict is passed as
            `model(**batch)`, a tuple or list as `model(*batch)`, and anything else as `model(batch)`.
            Padding that an `attention_mask` marks does not count. An iterable without a length must end
            within 4,096 batches and 2 GB.
        method: how a layer is pruned. "admm" fits the mask and the kept weights to the dense model's
            outputs. "sparsegpt" is less accurate. "wanda" and "magnitude" only choose a mask.
        tune: the number of epochs for which each block's kept weights are then trained toward the dense
            model's outputs, or 0 for no tuning.
        budget: "uniform" prunes each layer alike. "owl" prunes less in blocks that have many outliers.
        include: the parameters to prune, as for `pruning.magnitude`. By default, the linear layers,
            convolutions and experts, without embeddings, output layers, routers and constants.
        exclude: the parameters to leave alone, in the same forms.
        device: the device on which each block is pruned, such as "cuda" for a model in CPU memory. By
            default, the block's own device.
        progress: whether to show a bar with the block and the time left.

    Raises:
        ValueError: an argument is wrong, nothing is left to prune, a weight or activation is not finite, or
            a GPU lacks the memory for a block.
        TypeError: the model's forward does not accept a batch, as when the batch includes the labels.

    Example:
        >>> model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
        >>> model = st.prune(model, 0.75, [torch.randn(256, 16)], progress=False)
        >>> model[0].weight.nnz, type(model[2].weight).__name__  # The head stays dense.
        (256, 'Parameter')
    """
    PruneOptions(sparsity, method, tune, budget, include, exclude, device, progress).run(model, batches)
    return model


@dataclass(frozen=True)
class PruneOptions:
    """The options of `prune`. The constructor makes every check that needs no model."""

    sparsity: float | str
    method: str
    tune: int
    budget: str
    include: Selectors
    exclude: Selectors
    device: torch.device | str | None
    progress: bool = True

    def __post_init__(self) -> None:
        parsed = parse_sparsity(self.sparsity)
        check_choice(self.method, "method", list(METHODS))
        check_count(self.tune, "tune, a number of epochs,", least=0)
        check_choice(self.budget, "budget", ("uniform", "owl"))
        if self.budget == "owl" and isinstance(parsed, NOfM):
            raise ValueError(
                f"budget='owl' gives each block a sparsity of its own, which \"{parsed}\" does not allow"
            )
        usable_device(self.device)

    def weights_to_prune(self, model: nn.Module, batches: Iterable[object]) -> dict[str, torch.Tensor]:
        """Return the weights that `run` would prune, and raise whatever it would raise before it starts."""
        with self._planned(model, batches) as plan:
            return plan.weights

    def run(self, model: nn.Module, batches: Iterable[object], journal: Journal | None = None) -> None:
        """Prune the model. Blocks that `journal` holds are restored, and the others are saved to it."""
        method, device = METHODS[self.method], usable_device(self.device)
        with self._planned(model, batches) as plan:
            walk = BlockwisePruning(unwrapped(model), plan, method, self.tune, device, self.progress, journal)
            walk.run(parse_sparsity(self.sparsity), self.budget)

    @contextmanager
    def _planned(self, model: nn.Module, batches: Iterable[object]) -> Iterator[PruningPlan]:
        """Yield a checked plan, while the model is set up for calibration."""
        if isinstance(model, DistributedModule):
            raise TypeError("prune needs the whole model: prune it before it goes into the Pipeline")
        weights = prunable_weights(model, self.include, self.exclude)
        inner = unwrapped(model)
        device, home = usable_device(self.device), next(model.parameters()).device
        with (
            without_hub_kernels(inner),
            evaluating(inner),
            preserve_rng(inner),
            without_caches(inner),
            wide_products(inner),
        ):
            by_default, is_offloaded = self.include is None, device not in (None, home)
            plan = make_plan(inner, weights, batches, by_default=by_default, is_offloaded=is_offloaded)
            check_plan(inner, plan, parse_sparsity(self.sparsity))
            check_memory(plan, METHODS[self.method].needs, self.tune, device)
            yield plan


def usable_device(device: torch.device | str | None) -> torch.device | None:
    """Return the device with its index, or raise if it cannot hold a tensor."""
    if device is None:
        return None
    try:
        probe = torch.ones(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError) as error:  # A torch that was built without CUDA asserts.
        raise ValueError(f"device {str(device)!r} cannot be used: {error}") from None
    return probe.device
