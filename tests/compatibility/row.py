"""A row of the compatibility table, and the small model that rows are tried on."""

import copy
import re
from collections.abc import Callable
from contextlib import contextmanager
from enum import Enum
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn

import sparsetensor as st
from tests.reference import assert_same_state, train_both


class Verdict(Enum):
    WORKS = "works"
    WARNS = "warns"
    REFUSED = "refused"
    # The user asked for another model, such as a quantized one, which is right but has no mask.
    DENSE = "gives a dense model"


class Row(NamedTuple):
    """Something that a library does to a packed parameter, and what comes of it.

    Attributes:
        check: takes a packed `network()`, its dense reference and this row, and asserts the right result.
        way_out: words of the warning or the refusal, which the table quotes.
        note: what else the table says.
        needs: a package that only `make check NAME=compatibility` installs.
        slow: whether only `make check NAME=compatibility` runs the row, which is slow or redundant.
    """

    library: str
    action: str
    check: Callable[..., None]
    verdict: Verdict = Verdict.WORKS
    way_out: str = ""
    note: str = ""
    needs: str = ""
    slow: bool = False

    @contextmanager
    def attempt(self, model):
        """Expect the block to do as the verdict says. A refusal must leave the model as it was."""
        if self.verdict is Verdict.WARNS:
            with pytest.warns(st.SparsityWarning, match=re.escape(self.way_out)):
                yield
        elif self.verdict is Verdict.REFUSED:
            before = copy.deepcopy(model)
            with pytest.raises((RuntimeError, ValueError), match=re.escape(self.way_out)):
                yield
            assert_same_state(model, before)
        else:
            yield


DENSIFY_FIRST = Verdict.REFUSED, "sparsetensor.densify(model) first"


def network():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 12)).double()


def inputs():
    return torch.randn(5, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def adopt(reference, **masks):
    """Tell the reference of new parameters: each keyword names one, and gives its mask."""
    reference.masks = {p: keep for p, keep in reference.masks.items() if p is reference.model[2].weight}
    for name, keep in masks.items():
        parameter = reference.model[0].get_parameter(name)
        reference.masks[parameter], reference.start[parameter] = keep, parameter.detach().clone()
        parameter.register_hook(partial(torch.mul, keep))


def train(model, reference):
    train_both(model, reference, inputs)
