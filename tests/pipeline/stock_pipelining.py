"""Sparse stages under torch.distributed.pipelining. A row of the compatibility table runs this."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from tests.reference import adamw, assert_close, assert_packed_like, assert_state_packed, twins


def train(rank):
    for schedule_type in (ScheduleGPipe, Schedule1F1B):
        halves = [nn.Sequential(nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 12)) for _ in range(2)]
        model, reference = twins(nn.Sequential(*halves).double())
        stage = PipelineStage(model[rank], rank, 2, torch.device("cpu"))
        schedule = schedule_type(stage, n_microbatches=4, loss_fn=F.mse_loss)
        optimizers = adamw(model[rank].parameters()), reference.optimizer(adamw)
        for _ in range(3):
            inputs, targets = torch.randn(2, 8, 12, dtype=torch.float64)
            schedule.step(inputs) if rank == 0 else schedule.step(target=targets)
            F.mse_loss(reference.model(inputs), targets).backward()
            for ours, theirs in zip(model[rank].parameters(), reference.model[rank].parameters()):
                assert_close(ours, theirs, 256)
                assert_close(ours.grad, theirs.grad, 256)
            assert_packed_like(model[rank][0].weight.grad, model[rank][0].weight)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert assert_state_packed(optimizers[0]) == 2
