"""Finding where a transformers model can be cut into pipeline stages.

A cut between two blocks is correct only if nothing crosses it except the hidden states that the earlier block
returns. To check this, the model's `forward` runs once with a stand-in for every module that has weights, so
no weights are needed. Each stand-in returns a new autograd leaf. The autograd graph then shows which modules'
outputs each module's arguments depend on.
"""

from collections.abc import Iterator, MutableMapping
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge
from transformers import PreTrainedModel

from ...compat.torch_private import map_instances, tensors_in_tree
from ...model.stacks import find_stacks, parameter_count
from .stand_ins import StandIn, hidden_states_in, with_modules, zeros_like_output

# A block returns its hidden states alone, or as the first item of a tuple of one of these lengths.
_TUPLE_LENGTHS = (None, 1, 2, 3)
_REFUSED_SETTINGS = {
    "is_encoder_decoder": "its decoder needs the encoder's output in every block",
    "output_router_logits": "its auxiliary router loss needs all blocks' logits. Set it to False",
    "layerdrop": "the stages would drop different blocks. Set it to 0",
}


class StageSplit(NamedTuple):
    """A model's modules that have parameters, by name and in the order in which they run.

    Attributes:
        front: the modules before the blocks, such as the embeddings.
        blocks: the transformer blocks.
        tail: the modules after the blocks, such as the last norm and the head.
        tuple_length: the length of the tuple that a block returns, or None if it returns a tensor.
        shifts_labels: whether the loss leaves out each row's first label, as a causal language model's does.
    """

    front: list[str]
    blocks: list[str]
    tail: list[str]
    tuple_length: int | None
    shifts_labels: bool


class CannotCut(ValueError):
    """The model cannot be split into stages correctly."""

    def __init__(self, model: nn.Module, reason: str) -> None:
        super().__init__(f"{type(model).__name__} cannot be cut into stages: {reason}")


def block_names(model: PreTrainedModel) -> list[str]:
    """Return the names of the model's blocks: the stack that its `pp_plan` names, or else the largest."""
    names = {module: name for name, module in model.named_modules()}
    stacks = find_stacks(model, inner=False)
    planned = [stack for stack in stacks if names[stack[0]].rpartition(".")[0] in (model.pp_plan or ())]
    if not stacks:
        raise ValueError(f"{type(model).__name__} has no list of blocks")
    return [names[block] for block in max(planned or stacks, key=lambda stack: parameter_count(*stack))]


def find_stage_split(model: PreTrainedModel, skeleton: PreTrainedModel) -> StageSplit:
    """Find the model's parts, or raise CannotCut. `skeleton` is a copy of the model that needs no weights."""
    for setting, reason in _REFUSED_SETTINGS.items():
        if getattr(model.config, setting, False):
            raise CannotCut(model, f"its config has {setting}, and {reason}")
    if model.main_input_name != "input_ids":
        raise CannotCut(
            model, f"it takes {model.main_input_name}, and only models of input_ids are supported"
        )
    blocks = block_names(model)
    others = list(_modules_outside_stack(model, "", blocks[0].rpartition(".")[0]))
    errors = []
    for length in _TUPLE_LENGTHS:
        try:
            return _Trial(model, skeleton, blocks, others, length).parts()
        except CannotCut:
            raise
        except Exception as error:  # The model may expect its blocks to return another tuple length.
            errors.append(error)
    raise CannotCut(model, f"its forward does not run without its blocks ({errors[0]})") from errors[0]


def _modules_outside_stack(module: nn.Module, name: str, stack: str) -> Iterator[str]:
    """Yield the names of the outermost modules that have parameters and do not contain the stack."""
    if name == stack or not list(module.parameters()):
        return
    if name and not stack.startswith(f"{name}.") and not isinstance(module, nn.ModuleList | nn.ModuleDict):
        yield name
        return
    for own, _ in module.named_parameters(name, recurse=False):
        raise CannotCut(module, f"{own!r} is in no module that a stage could hold")
    for child_name, child in module.named_children():
        yield from _modules_outside_stack(child, f"{name}.{child_name}".removeprefix("."), stack)


def without_cache(model: nn.Module) -> dict[str, bool]:
    """Return the keyword argument that turns the key-value cache off, if the model accepts it."""
    return {"use_cache": False} if "use_cache" in signature(model.forward).parameters else {}


def as_block_result(hidden: torch.Tensor, tuple_length: int | None, filler: object = None) -> object:
    return hidden if tuple_length is None else (hidden, *[filler] * (tuple_length - 1))


class _Trial:
    """One run of the model with stand-ins, each of which returns a new leaf of the autograd graph."""

    def __init__(
        self,
        model: PreTrainedModel,
        skeleton: PreTrainedModel,
        blocks: list[str],
        others: list[str],
        tuple_length: int | None,
    ) -> None:
        self._model, self._skeleton, self._tuple_length = model, skeleton, tuple_length
        self._blocks, self._others = blocks, others
        device = "cpu" if model.device.type == "meta" else model.device
        self._like = torch.empty(0, dtype=model.dtype, device=device)
        self._front: list[str] = []
        self._tail: list[str] = []
        self._blocks_run = 0
        self._hidden: torch.Tensor | None = None
        # A description of the output that each leaf represents, in order of creation.
        self._sources: dict[torch.Tensor, str] = {}

    @torch.inference_mode(mode=False)
    @torch.enable_grad()
    def parts(self) -> StageSplit:
        calls = {name: partial(self._run_block, name) for name in self._blocks}
        calls |= {name: partial(self._run_other, name) for name in self._others}
        stand_ins = {
            n: StandIn(self._skeleton.get_submodule(n), call, self._like) for n, call in calls.items()
        }
        ids = torch.ones(2, 3, dtype=torch.int64, device=self._like.device)
        labels = {"labels": ids} if self._model.can_generate() else {}
        with torch.random.fork_rng([ids.device] if ids.is_cuda else []):
            output = with_modules(self._model, stand_ins)(
                input_ids=ids, **labels, **without_cache(self._model)
            )
        if unused := [
            name for name in calls if name not in (*self._front, *self._finished_blocks(), *self._tail)
        ]:
            raise CannotCut(
                self._model, f"{unused[0]!r} does not run on text alone, so it cannot be assigned to a stage"
            )
        if getattr(output, "logits", None) is None:
            raise CannotCut(self._model, "it has no head that gives logits and a loss")
        self._check_needs_only_the_tail("its output", output.logits)
        shifts = bool(labels) and self._ignores_last_position(output.loss)
        return StageSplit(self._front, self._blocks, self._tail, self._tuple_length, shifts)

    def _finished_blocks(self) -> list[str]:
        return self._blocks[: self._blocks_run]

    def _ignores_last_position(self, loss: torch.Tensor) -> bool:
        (gradient,) = torch.autograd.grad(loss, list(self._sources)[-1])
        return not gradient[:, -1].any()

    def _traced_output(self, source: str, like: torch.Tensor) -> torch.Tensor:
        """Return a tensor shaped as `like` that depends on a new leaf, and record `source` as its origin."""
        if not like.is_floating_point():
            return like
        self._sources[leaf := torch.zeros_like(like, requires_grad=True)] = source
        return leaf.clone()

    def _sources_of(self, tree: object) -> list[str]:
        """Return the origin of each leaf that the tensors in `tree` depend on."""
        tensors = [tensor for tensor in tensors_in_tree(tree) if tensor.requires_grad]
        waiting: list[Node | None] = [get_gradient_edge(tensor).node for tensor in tensors]
        seen, found = set(), []
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
                if hasattr(node, "variable"):
                    found.append(self._sources.get(node.variable, "a weight of another module"))
        return found

    def _run_block(self, name: str, /, *args: Any, **kwargs: Any) -> object:
        hidden = hidden_states_in(args, kwargs)
        if (
            name != self._blocks[min(self._blocks_run, len(self._blocks) - 1)]
            or name in self._finished_blocks()
        ):
            raise CannotCut(self._model, f"{name!r} does not run exactly once and in order")
        self._check_shape(hidden)
        if self._hidden is not None and hidden is not self._hidden:
            raise CannotCut(self._model, f"the hidden states change on their way into {name!r}")
        others = [value for value in (*args, *kwargs.values()) if value is not hidden]
        if sources := self._sources_of(others):
            raise CannotCut(self._model, f"beside its hidden states, {name!r} needs {sources[0]}")
        if any(isinstance(value, MutableMapping | list) and not value for value in others):
            raise CannotCut(
                self._model, f"{name!r} is given a container through which blocks can share state"
            )
        self._blocks_run += 1
        extra = self._traced_output(f"a further result of {name!r}", hidden)
        self._hidden = self._traced_output(f"the output of {name!r}", hidden)
        return as_block_result(self._hidden, self._tuple_length, extra)

    def _check_shape(self, hidden: torch.Tensor) -> None:
        if self._hidden is not None and hidden.shape != self._hidden.shape:
            raise TypeError("a block's result is a tuple")

    def _run_other(self, name: str, /, *args: Any, **kwargs: Any) -> object:
        if self._blocks_run and (self._blocks_run < len(self._blocks) or name in self._front):
            raise CannotCut(self._model, f"{name!r} would be needed on more than one stage")
        if self._blocks_run:
            self._check_needs_only_the_tail(repr(name), (args, kwargs))
        side = self._tail if self._blocks_run else self._front
        side += [name] * (name not in side)
        zeros = zeros_like_output(self._skeleton.get_submodule(name), self._like.device, *args, **kwargs)
        return map_instances(torch.Tensor, partial(self._traced_output, f"the output of {name!r}"), zeros)

    def _check_needs_only_the_tail(self, what: str, tree: object) -> None:
        allowed = {f"the output of {name!r}" for name in (self._blocks[-1], *self._tail)}
        if foreign := [source for source in self._sources_of(tree) if source not in allowed]:
            raise CannotCut(self._model, f"{what} needs {foreign[0]}")
