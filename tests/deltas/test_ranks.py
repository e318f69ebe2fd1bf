"""Publishing from a model under DDP and FSDP2, while a pruner changes its masks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import sparsetensor as st
from tests.deltas.models import snapshot
from tests.distributed.test_fsdp import run_sharded
from tests.integrations.language_models import TOKENS, language_model
from tests.reference import DEVICE


def train_and_publish(rank, mode, folder):
    model, pruner = language_model("gpt2", dtype=torch.float32), None
    if mode != "stock FSDP2":
        st.sparsify(model, st.pruning.magnitude(model, 0.3))
    if mode == "DDP":
        wrapped = nn.parallel.DistributedDataParallel(model)
    else:
        shard = fully_shard if mode == "stock FSDP2" else st.distributed.fully_shard
        wrapped = model
        for part in (*(model.transformer.h if mode == "FSDP2" else ()), model):
            shard(part)
    if mode == "FSDP2":
        pruner = st.pruning.Gradual(model, 0.8, start=1, end=2, every=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    publisher = st.deltas.Publisher(wrapped, folder / "run", torch.bfloat16)
    subscriber = st.deltas.Subscriber(worker := language_model("gpt2", 1, torch.bfloat16), folder / "run")
    for version in range(1, 5):
        ids = TOKENS[rank::2][:4].to(DEVICE)
        wrapped(ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad(), pruner and pruner.step(optimizer)
        with torch.no_grad():  # This leaves the root's parameters unsharded.
            wrapped(ids)
        assert publisher.publish() == (None if rank else version)
        if mode != "DDP" or rank == 0:
            st.save(wrapped, folder / "expected.safetensors")
        dist.barrier()
        expected = st.load(language_model("gpt2", dtype=torch.float32), folder / "expected.safetensors")
        assert subscriber.update() == version and snapshot(worker) == snapshot(expected, torch.bfloat16)
        dist.barrier()
    assert (folder / "run/00000004.delta.safetensors").stat().st_size < 20_000
    if mode != "DDP":
        with pytest.raises(RuntimeError, match="holds whole"):
            st.deltas.Subscriber(model, folder / "run").update()


@pytest.mark.parametrize("mode", ["DDP", "FSDP2", "stock FSDP2"])
def test_the_first_rank_publishes_the_whole_model(mode, tmp_path):
    run_sharded(train_and_publish, mode, tmp_path)
