"""A Pipeline in which each stage runs the model's own `forward`, with stand-ins for other stages' modules.

The stand-ins for the embeddings return zeros, and the stand-ins for earlier blocks return the hidden states
that this stage received. The stage's own blocks then run, and the first stand-in after them ends `forward` by
raising `StopForward`. Every stage therefore computes positions, attention masks and sliding windows for
itself, and only the hidden states are sent between ranks.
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


class ModelInfo(NamedTuple):
    """What every stage knows about the whole model.

    Attributes:
        skeleton: the model without its weights.
        parts: the names of its blocks, and of the modules before and after them.
        stored_names: the names of the tensors that a folder holds.
        shared_buffers: the stored tensors that belong to no stage's modules, by name.
    """

    skeleton: PreTrainedModel
    parts: StageSplit
    stored_names: list[str]
    shared_buffers: dict[str, torch.Tensor]


class _StageForward:
    """Runs the model's `forward` from this stage's first module to its last.

    Args:
        model: supplies the modules that have no parameters, such as the rotary embedding.
        model_info: describes the whole model.
        own: this stage's modules, by name.
        device: the device of this stage's modules.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        model_info: ModelInfo,
        own: Mapping[str, nn.Module],
        device: torch.device,
    ) -> None:
        skeleton, parts = model_info.skeleton, model_info.parts
        self._tuple_length = parts.tuple_length
        self._device = device
        self._without_cache = without_cache(model)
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
        """Return the next stage's input. The last stage returns the loss, or the logits without targets."""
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
    """The Pipeline that `pipeline` returns. Its layers keep their names from the model."""

    def __init__(
        self,
        model: PreTrainedModel,
        model_info: ModelInfo,
        factories: Mapping[str, Callable[[], nn.Module]],
        *,
        checkpoint: bool = False,
        **options: Any,
    ) -> None:
        if model_info.parts.shifts_labels and options.get("loss_weight") is None:
            options["loss_weight"] = _count_shifted_labels
        super().__init__(factories, _the_models_loss, **options)
        if model is not model_info.skeleton:
            self._given.update(map(model.get_submodule, factories))
        self._model_info = model_info
        names = list(factories)
        blocks = model_info.parts.blocks
        with self._grid.closing_on_error():
            if not all(names[start] in blocks[1:] for start in self.split):
                raise CannotCut(model, f"{self.stages} stages need a block each, and it has {len(blocks)}")
            starts = [0, *self.split, len(names)]
            own = {
                name: self.get_submodule(name) for name in names[starts[self.stage] : starts[self.stage + 1]]
            }
            self._forward = _StageForward(model, model_info, own, self._device)
            if checkpoint:
                self._forward.model.activation_checkpointing_enable({"use_reentrant": False})
        self.split = [blocks.index(names[start]) for start in self.split]
        self.training = model.training

    def train(self, mode: bool = True) -> Self:
        self._forward.model.train(mode)
        return super().train(mode)

    def _fingerprint(self, inputs: Message, targets: Message) -> str:
        """Validate the batch, and include the inputs in the fingerprint, since every stage reads them."""
        if not isinstance(inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs, torch.Tensor):
            raise TypeError(
                "inputs must be a tensor of token ids, or a dict of the model's arguments with one under "
                f"'input_ids', as from a tokenizer with return_tensors='pt', not {inputs!r:.60}"
            )
        if isinstance(inputs, Mapping) and inputs.get("output_router_logits"):
            raise CannotCut(self._model_info.skeleton, "output_router_logits needs all blocks' logits")
        return batches.fingerprint(inputs, targets, with_inputs=True)

    def _through_layers(self, x: Message, microbatch: Microbatch) -> Message:
        return self._forward(None if self._grid.is_first else x, microbatch)

    def step(self, inputs: Message, targets: Message = None, **options: Any) -> torch.Tensor:
        """Run `Pipeline.step`. Without `targets`, the labels are `inputs["labels"]`."""
        return super().step(inputs, _labels(inputs, targets), **options)

    def evaluate(self, inputs: Message, targets: Message = None) -> torch.Tensor:
        """Run `Pipeline.evaluate`. Without `targets`, the labels are `inputs["labels"]`."""
        return super().evaluate(inputs, _labels(inputs, targets))

    def __getattr__(self, name: str) -> Any:
        if name in _ONLY_FOR_A_WHOLE_MODEL:
            raise AttributeError(
                f"a pipeline has no {name}, since a rank holds only its stage: call sparsetensor's "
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
