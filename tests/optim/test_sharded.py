"""`OnValues` under FSDP2 and tensor parallelism, against one process."""

import pytest
import torch
import torch.distributed as dist

import sparsetensor as st
from sparsetensor.optim import OnValues
from sparsetensor.pruning import Gradual, RigL
from tests.distributed.modes import PRUNERS, Job, assert_same_model
from tests.optim.test_on_values import eight_bit_adamw
from tests.processes import run_ranks

MODES = [{"fsdp": 2}, {"tp": 2}]
# Each shard of the MLP's weights keeps enough values for 8-bit state. Only the first shard of the embedding
# does.
WIDE = {"hidden_size": 64, "intermediate_size": 640, "num_hidden_layers": 1, "vocab_size": 127}


def job(mode, pruner, kind, dtype=torch.float64, sizes=None, **options):
    made = Job(mode, pruner, dtype=dtype, **sizes or {})
    made.optimizer = OnValues(made.model.parameters(), kind, **options)
    return made


def change_from(start, end):
    return torch.cat(
        [(end[name].float() - start[name].float()).to_dense().flatten() for name in start]
    ).detach()


def _equals_one_process(rank, mode, folder):
    from timm.optim import Lamb

    for kind, pruner in [(torch.optim.AdamW, "gradual"), (torch.optim.AdamW, "rigl"), (Lamb, "rigl")]:
        alone, ours = (job(each, PRUNERS[pruner], kind, lr=0.01, eps=1e-3) for each in ({}, mode))
        if kind is Lamb and "tp" in mode:
            with pytest.raises(TypeError, match="Lamb needs whole weights"):
                ours.train([0])
            continue
        assert ours.train(range(6)) == alone.train(range(6))
        assert_same_model(ours.whole(folder / "whole"), alone.whole(None), 1e-6)


def _small_updates_and_8_bit_state_follow_a_pruner_and_resume(rank, mode, library, folder):
    def pruner(model):
        return Gradual(model, 0.5, start=2, end=6, every=2)

    kind = eight_bit_adamw(library)
    ours, resumed = (job(mode, pruner, kind, torch.bfloat16, WIDE, lr=2e-5) for _ in range(2))
    exact = job({}, None, torch.optim.AdamW, torch.float32, WIDE, lr=2e-5)
    with torch.compiler.set_stance("force_eager"):
        ours.train(range(5))
        ours.save(folder / "run")
        resumed.load(folder / "run")
        for each in (ours, resumed):
            each.train(range(5, 7))
        start = ours.whole(folder / "start")
        assert_same_model(resumed.whole(folder / "whole"), start, 0)
        row = next(r for r in st.summary(ours.model, ours.optimizer).rows if "up_proj" in r.name)
        without = next(r for r in st.summary(ours.model).rows if r.name == row.name)
        assert row.packed_bytes - without.packed_bytes < 2.5 * 64 * 640 / 4

        st.load(exact.model, folder / "start")
        ours.optimizer.state.clear()
        for each in (ours, exact):
            each.train([0] * 20)
    found, right = (change_from(start, each.whole(folder / "whole")) for each in (ours, exact))
    assert (share := (found @ right / (right @ right)).item()) == pytest.approx(1, abs=0.1), share
    norm = ours.model.model.norm.weight
    if "tp" in mode:
        dist.all_gather_object(norms := [None, None], st.model.sharded.local_part(norm).cpu())
        assert torch.equal(*norms)

    dist.all_gather_object(states := [None, None], ours.optimizer.state_dict())
    ours.optimizer.load_state_dict(states[1 - rank])
    with pytest.raises(st.MaskError, match=rf"made for shard \[{1 - rank}\] of \[2\]"):
        ours.optimizer.step()


def _rigl_runs_on_8_bit_state(rank, mode, folder):
    def pruner(model):
        return RigL(model, 0.5, end=99, every=2, budget="uniform")

    kind = eight_bit_adamw("bitsandbytes.optim")
    alone, ours = (job(each, pruner, kind, torch.float32, WIDE, lr=1e-3) for each in ({}, mode))
    start = ours.whole(folder / "whole")
    assert ours.train(range(5)) == alone.train(range(5)) == [1, 3]
    found, right = (change_from(start, each.whole(folder / "whole")) for each in (ours, alone))
    assert torch.cosine_similarity(found, right, dim=0) > 0.95


def _all(rank, mode, folder):
    _equals_one_process(rank, mode, folder)
    _small_updates_and_8_bit_state_follow_a_pruner_and_resume(rank, mode, "bitsandbytes.optim", folder)
    _rigl_runs_on_8_bit_state(rank, mode, folder)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_sharded_steps(mode, tmp_path):
    run_ranks(_all, mode, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_torchao(mode, tmp_path):
    run_ranks(_small_updates_and_8_bit_state_follow_a_pruner_and_resume, mode, "torchao.optim", tmp_path)


def _a_pipeline_resumes_exactly(rank, folder):
    def pruner(model):
        return Gradual(model, 0.5, end=2)

    for kind, dtype in [
        (eight_bit_adamw("bitsandbytes.optim"), torch.bfloat16),
        (torch.optim.AdamW, torch.float16),
    ]:
        ours, resumed = (job({"pp": 1, "tp": 2}, pruner, kind, dtype, WIDE) for _ in range(2))
        ours.train(range(3))
        ours.save(folder / kind.__name__)
        resumed.load(folder / kind.__name__)
        for each in (ours, resumed):
            each.train([3])
        assert_same_model(resumed.whole(folder / "whole"), ours.whole(folder / "whole"), 0)
        for each in (ours, resumed):
            each.close()


@pytest.mark.slow
def test_a_pipeline_with_tensor_parallelism_resumes_exactly(tmp_path):
    run_ranks(_a_pipeline_resumes_exactly, tmp_path)
