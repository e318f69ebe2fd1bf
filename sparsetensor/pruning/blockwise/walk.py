"""Carrying out a `PruningPlan`: visiting the blocks in order, and pruning, tuning and packing each one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from tqdm.auto import tqdm

from ...backends.allocation import trim_heap
from ...base import text
from ...model.convert import replace_with_packed
from ...model.swapping import converting
from ...tensor import SparseTensor
from ..batches import map_tensors
from ..budgets import Quota, uniform_counts
from ..calibration import unreached_names, warn_of_unreached
from ..from_scores import Scores, choose_mask, warn_of_sparser
from ..model_weights import ModelWeights
from ..sparsities import NOfM
from . import owl
from .blocks import Block
from .journal import Journal, PrunedBlock
from .moments import Needs
from .one_block import BlockPruner, Method
from .plan import PruningPlan
from .replay import BlockCall, Replay, calls_in_full_runs
from .tuning import tune_block
from .working_copy import WorkingCopy


@dataclass
class BlockwisePruning:
    """Runs the calibration batches through the dense and the pruned blocks, and prunes each block in turn.

    The pruned model's activations are a block's inputs, and the dense model's activations are its targets.
    The options are those of `prune`, and `epochs` is its `tune`.
    """

    model: nn.Module
    plan: PruningPlan
    method: Method
    epochs: int
    device: torch.device | None
    progress: bool
    journal: Journal | None

    def __post_init__(self) -> None:
        self._left_dense, self._by_magnitude = list(self.plan.unreached), list[str]()
        self._sparser: list[str] = []

    def run(self, sparsity: float | NOfM, budget: str) -> None:
        """Prune the model, and then warn about the weights that could not be pruned as requested."""
        sparsities = dict.fromkeys(self.plan.blocks, sparsity)
        if budget == "owl" and isinstance(sparsity, float):
            sparsities.update(self._owl_sparsities(sparsity))
        try:
            self._prune_weights_outside_blocks(sparsity)
            self._prune_blocks(sparsities)
        finally:
            # Update the hooks of modules that contain the blocks, or whose weights are tied to them.
            with converting(self.model):
                pass
        warn_of_unreached(self._left_dense, "those weights are left as they were")
        warn_of_unreached(self._by_magnitude, "those experts are pruned by magnitude")
        if self._sparser:
            warn_of_sparser(self._sparser)

    def _owl_sparsities(self, sparsity: float) -> dict[Block, float]:
        """Return a sparsity for each block with weights to prune, from one pass through the dense model."""
        replay, shares = self._replay(), {}
        for block in self._with_progress("measuring"):
            calls, copy = self._calls(replay, block), self._working_copy(block)
            if weights := self.plan.blocks[block]:
                shares[block] = owl.outlier_share(
                    BlockPruner(copy, weights, self.plan.layouts).wanda_scores(calls)
                )
            if replay is not None:
                replay.store_outputs(block, calls, self._outputs(block, copy, copy.dense, calls))
        sizes = [self._size(block) for block in shares]
        return dict(zip(shares, owl.block_sparsities(shares.values(), sizes, sparsity))) if shares else {}

    def _prune_weights_outside_blocks(self, sparsity: float | NOfM) -> None:
        """Prune by magnitude the weights that belong to no block, such as an embedding named in `include`."""
        weights = self.plan.outside_blocks
        quota = sparsity if isinstance(sparsity, NOfM) else Quota(sparsity, "uniform")
        for name, weight in weights.items():
            mask = choose_mask(Scores.magnitudes(ModelWeights(self.model, [name])), self.plan.layouts, quota)
            replace_with_packed(self.model, {name: weight}, {name: weight}, mask)

    def _prune_blocks(self, sparsities: Mapping[Block, float | NOfM]) -> None:
        needs_calls = self.epochs or self.method.needs is not Needs.NOTHING
        needs_dense_calls = self.epochs or self.method.needs is Needs.GRAM_AND_DRIFT
        replay = self._replay() if needs_calls else None
        dense_replay = self._replay() if needs_dense_calls else None
        for block in self._with_progress("pruning"):
            calls = self._calls(replay, block) if needs_calls else []
            self._prune_block(block, sparsities[block], calls, replay, dense_replay)

    def _prune_block(
        self,
        block: Block,
        sparsity: float | NOfM,
        calls: list[BlockCall],
        replay: Replay | None,
        dense_replay: Replay | None,
    ) -> None:
        weights, copy = self.plan.blocks[block], self._working_copy(block)
        # Only a replay has the dense model's activations. Without one, the targets are the dense block's
        # outputs on the pruned model's inputs.
        dense_calls = calls if dense_replay is None else dense_replay.calls(block)
        if [call.batch for call in dense_calls] != [call.batch for call in calls]:
            dense_calls = calls  # Pruning has changed which batches reach this block.
        journal = self.journal if weights else None
        number = list(self.plan.blocks).index(block)
        stored = None if journal is None else journal.read(number)
        pruner = BlockPruner(copy, weights, self.plan.layouts)
        if stored is None:
            with copy.full_precision():
                pruner.prune(sparsity, self.method, calls, dense_calls)
        epochs = self.epochs if pruner.masks else 0
        if dense_replay is not None or epochs:
            targets = self._outputs(block, copy, copy.dense, dense_calls)
            if dense_replay is not None:
                dense_replay.store_outputs(block, dense_calls, targets)
            del dense_calls
            if epochs:
                with copy.full_precision():
                    tune_block(copy, pruner.masks, calls, targets, epochs)
        result = stored or PrunedBlock(_rounded(copy, weights, pruner.masks), pruner.masks, pruner.reached)
        if journal is not None and stored is None:
            journal.write(number, result)
        for name, values in result.values.items():
            copy.pruned[name].copy_(values)
        if replay is not None:
            replay.store_outputs(block, calls, self._outputs(block, copy, copy.pruned, calls))
        self._record_warnings(weights, result, sparsity)
        replace_with_packed(block.module, weights, result.values, result.masks)

    def _record_warnings(
        self, weights: Mapping[str, torch.Tensor], result: PrunedBlock, sparsity: float | NOfM
    ) -> None:
        for name, reached in result.reached.items():
            names = self._by_magnitude if name in result.masks else self._left_dense
            names += unreached_names(name, self.plan.layouts[id(weights[name])], reached)
        for name, mask in result.masks.items():
            if isinstance(weights[name], SparseTensor):
                fraction = 1 - sparsity.n / sparsity.m if isinstance(sparsity, NOfM) else sparsity
                if mask.count_nonzero() < uniform_counts({name: mask.shape}, fraction)[name]:
                    self._sparser.append(name)

    def _replay(self) -> Replay | None:
        return Replay(self.model, list(self.plan.blocks), self.plan.batches) if self.plan.can_replay else None

    def _calls(self, replay: Replay | None, block: Block) -> list[BlockCall]:
        if replay is not None:
            return replay.calls(block)
        return calls_in_full_runs(self.model, block, self.plan.batches, is_once=self.plan.is_regular)

    def _working_copy(self, block: Block) -> WorkingCopy:
        return WorkingCopy(block.module, self.plan.blocks[block], self.device or self._home(block))

    def _home(self, block: Block) -> torch.device:
        """Return the block's device, or the model's device if the block has no parameter."""
        return next(block.module.parameters(), next(self.model.parameters())).device

    def _outputs(
        self, block: Block, copy: WorkingCopy, weights: Mapping[str, torch.Tensor], calls: Sequence[BlockCall]
    ) -> list[object]:
        """Return the block's outputs as the model would have them: on its device, and in its dtypes."""
        home = self._home(block)

        def stored(output: object) -> object:
            dtypes = iter(self.plan.output_dtypes[block])

            def narrowed(tensor: torch.Tensor) -> torch.Tensor:
                dtype = next(dtypes, tensor.dtype)
                return tensor.to(
                    home, dtype if dtype.is_floating_point == tensor.is_floating_point() else None
                )

            return map_tensors(narrowed, output)

        return [stored(copy.run(weights, call)) for call in calls]

    def _size(self, block: Block) -> int:
        return sum(weight.numel() for weight in self.plan.blocks[block].values())

    def _with_progress(self, verb: str) -> Iterable[Block]:
        """Yield the blocks that have to run, and show a progress bar that advances by their weight counts."""
        blocks = [block for block, weights in self.plan.blocks.items() if weights or self.plan.can_replay]
        layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"
        with tqdm(total=sum(map(self._size, blocks)), bar_format=layout, disable=not self.progress) as bar:
            for block in blocks:
                bar.set_description_str(f"{verb} {text.printable(block.name)}")
                yield block
                trim_heap()
                bar.update(self._size(block))


def _rounded(
    copy: WorkingCopy, weights: Mapping[str, torch.Tensor], names: Iterable[str]
) -> dict[str, torch.Tensor]:
    """Return these pruned weights in the model's dtypes."""
    rounded = {name: copy.pruned[name].to(weights[name].dtype) for name in names}
    for name, values in rounded.items():
        if not values.isfinite().all():
            raise ValueError(f"the repaired weights of {name!r} overflow {values.dtype}: use a wider dtype")
    return rounded
