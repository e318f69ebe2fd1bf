"""A Pipeline whose stages run a model's own `forward`, each with stand-ins for the other stages' modules.

So every stage computes the positions, masks and windows for itself, and only the hidden states travel.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import nn
from transformers import PreTrainedModel

from ...model.stacks import StopForward
from ...pipeline import Pipeline, batches
from ...pipeline.batches import Microbatch
from ...pipeline.p2p.trees import Message
from .stage_split import CannotCut, StageSplit, as_block_result, without_cache
from .stand_ins import StandIn, hidden_states_in, with_modules, zeros_like_output

_IGNORED = -100
_ONLY_FOR_A_WHOLE_MODEL = ("save_pretrained", "generate", "config")


class Blueprint(NamedTuple):
    """All that a stage knows of the whole model.

    Attributes:
        skeleton: the model without its weights.
        parts: its parts.
        stored_names: the names of the tensors that a folder holds.
        shared_buffers: those of them that lie in no stage's modules, by name.
    """

    skeleton: PreTrainedModel
    parts: StageSplit
    stored_names: list[str]
    shared_buffers: dict[str, torch.Tensor]


class _StageForward:
    """Runs the model's `forward` from this stage's first module to its last.

    Args:
        model: gives the modules that have no parameters, such as that of the rotary positions.
        blueprint: describes it.
        own: this stage's modules, by name.
        device: where they are.
    """

    def __init__(
        self, model: PreTrainedModel, blueprint: Blueprint, own: Mapping[str, nn.Module], device: torch.device
    ) -> None:
        skeleton, parts = blueprint.skeleton, blueprint.parts
        self._tuple_length, self._device, self._without_cache = (
            parts.tuple_length,
            device,
            without_cache(model),
        )
        self._received: torch.Tensor | None = None
        first = next(number for number, name in enumerate(parts.blocks) if name in own)
        calls: dict[str, Callable[..., object]] = dict.fromkeys((*parts.blocks, *parts.tail), _end_stage)
        calls |= dict.fromkeys(parts.blocks[:first], self._earlier_block)
        calls |= {
            name: partial(zeros_like_output, skeleton.get_submodule(name), device) for name in parts.front
        }
        like = torch.empty(0, dtype=model.dtype, device=device)
        stand_ins = {name: StandIn(skeleton.get_submodule(name), call, like) for name, call in calls.items()}
        self.model: Any = with_modules(model, stand_ins).to(device)
        self.model = with_modules(self.model, own)

    def _earlier_block(self, *args: object, **kwargs: object) -> object:
        assert self._received is not None
        return as_block_result(self._received, self._tuple_length)

    def __call__(self, received: torch.Tensor | None, microbatch: Microbatch) -> torch.Tensor:
        """Return the next stage's input or, on the last stage, the loss. Without targets, the logits."""
        inputs, labels = batches.to_device((microbatch.inputs, microbatch.targets), self._device)
        inputs = dict(inputs) if isinstance(inputs, Mapping) else {"input_ids": inputs}
        self._received = received
        try:
            output = self.model(**inputs | self._without_cache | {"labels": labels})
        except StopForward as end:
            return end.args[0]  # type: ignore[no-any-return]
        finally:
            self._received = None
        return output.logits if labels is None else output.loss  # type: ignore[no-any-return]


def _end_stage(*args: Any, **kwargs: Any) -> NoReturn:
    raise StopForward(hidden_states_in(args, kwargs))


class PretrainedPipeline(Pipeline):
    """What `pipeline` returns. Its layers have the names that they have in the model."""

    def __init__(
        self,
        model: PreTrainedModel,
        blueprint: Blueprint,
        factories: Mapping[str, Callable[[], nn.Module]],
        *,
        checkpoint: bool = False,
        **options: Any,
    ) -> None:
        if blueprint.parts.shifts_labels and options.get("loss_weight") is None:
            options["loss_weight"] = _count_shifted_labels
        super().__init__(factories, _the_models_loss, **options)
        if model is not blueprint.skeleton:
            self._given.update(map(model.get_submodule, factories))
        self._blueprint, names, blocks = blueprint, list(factories), blueprint.parts.blocks
        with self._grid.closing_on_error():
            if not all(names[start] in blocks[1:] for start in self.split):
                raise CannotCut(model, f"{self.stages} stages need a block each, and it has {len(blocks)}")
            starts = [0, *self.split, len(names)]
            own = {
                name: self.get_submodule(name) for name in names[starts[self.stage] : starts[self.stage + 1]]
            }
            self._forward = _StageForward(model, blueprint, own, self._device)
            if checkpoint:
                self._forward.model.activation_checkpointing_enable({"use_reentrant": False})
        self.split, self.training = [blocks.index(names[start]) for start in self.split], model.training

    def train(self, mode: bool = True) -> Self:
        self._forward.model.train(mode)
        return super().train(mode)

    def _fingerprint(self, inputs: Message, targets: Message) -> str:
        """Check the batch too. Every stage reads the inputs, so all must have the same."""
        if not isinstance(inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs, torch.Tensor):
            raise TypeError(
                "inputs must be a tensor of token ids, or a dict of the model's arguments with one under "
                f"'input_ids', as from a tokenizer with return_tensors='pt', not {inputs!r:.60}"
            )
        if isinstance(inputs, Mapping) and inputs.get("output_router_logits"):
            raise CannotCut(self._blueprint.skeleton, "output_router_logits needs all blocks' logits")
        return batches.fingerprint(inputs, targets, with_inputs=True)

    def _through_layers(self, x: Message, microbatch: Microbatch) -> Message:
        return self._forward(None if self._grid.is_first else x, microbatch)

    def step(self, inputs: Message, targets: Message = None, **options: Any) -> torch.Tensor:
        """Do as `Pipeline.step` does. Without `targets`, the labels are `inputs["labels"]`."""
        return super().step(inputs, _labels(inputs, targets), **options)

    def evaluate(self, inputs: Message, targets: Message = None) -> torch.Tensor:
        """Do as `Pipeline.evaluate` does. Without `targets`, the labels are `inputs["labels"]`."""
        return super().evaluate(inputs, _labels(inputs, targets))

    def __getattr__(self, name: str) -> Any:
        if name in _ONLY_FOR_A_WHOLE_MODEL:
            raise AttributeError(
                f"a pipeline has no {name}, since a rank holds only its stage: call our "
                "save_pretrained(pipe, folder) on every rank, and from_pretrained(folder) for the whole model"
            )
        return super().__getattr__(name)


def _labels(inputs: Message, targets: Message) -> torch.Tensor:
    inside = inputs.get("labels") if isinstance(inputs, Mapping) else None
    labels = inside if targets is None else targets
    if not isinstance(labels, torch.Tensor):
        raise TypeError(f"the labels must be a tensor, in targets or in inputs['labels'], not {labels!r:.60}")
    if isinstance(inside, torch.Tensor) and inside is not labels and not torch.equal(inside, labels):
        raise ValueError("targets and inputs['labels'] differ: pass only one of them")
    return labels


def _the_models_loss(loss: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return loss


def _count_shifted_labels(labels: torch.Tensor) -> torch.Tensor:
    return (labels[..., 1:] != _IGNORED).sum()
