"""The loss that a pipeline's step returns."""

import copy

import pytest
import torch
import torch.nn.functional as F

from sparsetensor.pipeline import Pipeline
from sparsetensor.pipeline.p2p.encoder import sendable
from tests.pipeline.models import perceptron, rows
from tests.reference import through_a_file


def test_a_second_backward_is_explained_and_all_else_is_as_for_a_plain_tensor():
    pipe = Pipeline(perceptron(), F.mse_loss)
    losses = [pipe.step(*rows(4)) for _ in range(3)]
    loss, number = losses[0], losses[0].item()
    for backward in (loss.backward, lambda: torch.autograd.backward([loss])):
        with pytest.raises(RuntimeError, match=r"already run the backward pass.*remove loss.backward\(\)"):
            backward()
    assert f"{loss:.3f}" == f"{number:.3f}" and repr(loss).startswith("tensor(") and not loss.requires_grad
    for plain in (loss * 1, torch.stack(losses)[0], through_a_file(loss), sendable(loss)):
        assert type(plain) is torch.Tensor and plain.item() == number
    assert copy.deepcopy(losses) == losses
    loss.zero_()
    assert loss == 0
