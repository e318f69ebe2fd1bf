import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from tests import architectures
from tests.processes import run_ranks
from tests.reference import DEVICE, random_mask, train_both, twins


def _refused(rank):
    device = torch.empty(0, device=DEVICE).device
    for shard in (fully_shard, lambda model: FullyShardedDataParallel(model, device_id=device)):
        model, make_inputs = architectures.build("linear")
        model, reference = twins(model, {"2.weight": random_mask(model)["2.weight"]})
        with pytest.raises(
            RuntimeError, match=r"FSDP would train parameter '2\.weight' without.*distributed\.fully_shard"
        ):
            shard(model)
        train_both(model, reference, make_inputs)


def test_stock_fsdp_refuses_and_leaves_the_model_whole():
    run_ranks(_refused)
