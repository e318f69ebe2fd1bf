"""The entry point of `distill`, which checks the arguments and prepares both models."""

import inspect
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import TypeVar

import torch
from torch import nn

from ..model import sharded
from ..model.distributed_module import DistributedModule
from ..model.swapping import check_model
from ..pruning.blockwise.replay import without_caches
from ..pruning.model_state import evaluating, preserve_rng, unwrapped, without_hub_kernels
from ..pruning.sparsities import parse_sparsity
from ..pruning.weights import Selectors, reusable
from ..pruning.wide_products import wide_products
from ..tensor import SparseTensor
from .loop import Distillation, Options
from .objective import Loss

Model = TypeVar("Model", bound=nn.Module)


def distill(
    student: Model,
    teacher: nn.Module,
    batches: Iterable[object],
    *,
    sparsity: float | str | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    lr: float | None = None,
    loss: Loss | None = None,
    held_out: Iterable[object] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    include: Selectors = None,
    exclude: Selectors = None,
    progress: bool = True,
) -> Model:
    """Train a pruned model toward its teacher's outputs, in place and without labels, and return it.

    The student ends with the weights that had the lowest held-out loss, also after an error or Ctrl-C. Under
    torchrun, call this on every rank with the same arguments: the ranks divide each batch.

    Args:
        student: a packed model in float32 or bfloat16. With `sparsity`, it may be dense. Its frozen
            parameters and its dense embeddings are not trained. Both models run in eval mode.
        teacher: the model to imitate, usually the dense original. It may have another dtype or device.
        batches: a list or loader of inputs, in the forms that `prune` takes. Each batch is one step.
        sparsity: a fraction or "n:m" to which the student is pruned during the run.
        epochs: how many passes to make over the batches. By default one, or as many as fit into `minutes`.
        minutes: a time limit, to which the schedule is fitted.
        lr: AdamW's peak learning rate. By default, each parameter's rate is measured in the first steps.
        loss: replaces the default loss. It gets the student's output, the teacher's output and the batch, and
            returns a mean over the examples.
        held_out: the batches on which the student is judged. By default, the first few of `batches`, which
            are then not trained on.
        checkpoint: a file to which the run is saved regularly. If the file exists, the run continues from it.
        include: with `sparsity`, the parameters to prune, as for `prune`.
        exclude: with `sparsity`, the parameters to leave dense, as for `prune`.
        progress: whether to show a bar and the held-out losses.

    Raises:
        ValueError: an argument is wrong, the models' outputs do not match or are not finite, or the
            checkpoint belongs to another run.
        TypeError: a model's forward does not accept a batch, as when a tuple includes the labels.

    Example:
        >>> teacher = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
        >>> batches = [torch.randn(64, 16) for _ in range(50)]
        >>> import copy
        >>> student = st.distill(copy.deepcopy(teacher), teacher, batches, sparsity=0.75, progress=False)
        >>> student[0].weight.nnz
        256
    """
    epochs, minutes, lr = _positive(epochs, "epochs"), _positive(minutes, "minutes"), _positive(lr, "lr")
    if sparsity is None and not (include is None and exclude is None):
        raise ValueError("include and exclude choose the weights to prune, so they need a sparsity")
    if loss is not None:
        _check_loss(loss)
    target = None if sparsity is None else parse_sparsity(sparsity)
    ours, theirs = _checked_models(student, teacher, will_prune=target is not None)
    options = Options(
        target, epochs or (None if minutes else 1.0), minutes, lr, reusable(include), reusable(exclude)
    )
    with _prepared(ours, theirs):
        Distillation(ours, theirs, batches, held_out, loss, options).run(checkpoint, progress=progress)
    return student


def _positive(value: float | None, name: str) -> float | None:
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return None if value is None else float(value)


def _check_loss(loss: Loss) -> None:
    try:
        inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss).bind(1, 2, 3)
    except (TypeError, ValueError):
        raise TypeError(
            "loss must be a function of the student's output, the teacher's output and the batch, such as "
            f"`lambda ours, theirs, batch: F.mse_loss(ours, theirs)`, and not {loss!r:.60}"
        ) from None


def _checked_models(
    student: nn.Module, teacher: nn.Module, *, will_prune: bool
) -> tuple[nn.Module, nn.Module]:
    """Return both models without their wrappers, or raise if they cannot be used."""
    for model in (student, teacher):
        check_model(model)
        if isinstance(model, DistributedModule):
            raise TypeError("distill needs whole models, and not a Pipeline")
        sharded.refuse_if_sharded(
            model, "distill takes whole models, and divides the batches among the ranks"
        )
    trained = [parameter for parameter in student.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("the student has nothing to train: call student.requires_grad_()")
    if not set(trained).isdisjoint(teacher.parameters()):
        raise ValueError(
            "the student and the teacher share parameters. prune works in place, so make the student from "
            "copy.deepcopy(teacher)"
        )
    if not will_prune and not any(isinstance(parameter, SparseTensor) for parameter in student.parameters()):
        raise ValueError(
            "the student is not packed: prune it first, or pass a sparsity. The student is the first "
            "argument, and the teacher the second"
        )
    if any(parameter.dtype is torch.float16 for parameter in trained):
        raise ValueError(
            "the student is in float16, in which its gradients would underflow: convert it to bfloat16 or "
            "float32"
        )
    return unwrapped(student), unwrapped(teacher)


@contextmanager
def _prepared(student: nn.Module, teacher: nn.Module) -> Iterator[None]:
    """Within the block, both models are in eval mode, and gradients are off."""
    with ExitStack() as stack:
        for model in (student, teacher):
            for context in (without_hub_kernels, evaluating, without_caches):
                stack.enter_context(context(model))
        # The caller's autocast would otherwise keep its first copy of each weight for the whole run.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        torch.clear_autocast_cache()
        stack.enter_context(preserve_rng(student))
        stack.enter_context(wide_products(nn.ModuleList([student, teacher])))
        yield
