"""Handing a parameter's storage to another process."""

import copy
import multiprocessing
from functools import partial

import torch

import sparsetensor as st
from tests.processes import run_ranks
from tests.reference import (
    Reference,
    assert_close,
    assert_equal,
    assert_matches,
    sgd,
    step,
)

from .row import Row, Verdict, inputs


def one_step(rank, model):
    torch.set_num_threads(1)
    step(model, sgd(model.parameters()), inputs())


def assert_stepped_once(model, reference):
    step(reference.model, sgd(reference.model.parameters()), inputs())
    reference.model.zero_grad()
    assert_matches(model, reference)
    assert_close(model(inputs()), reference.model(inputs()))


def spawn(model, reference, row):
    model(inputs())  # A product that was prepared before the values moved must find them again.
    torch.multiprocessing.spawn(one_step, (model,))
    assert_stepped_once(model, reference)


class Outputs(torch.utils.data.Dataset):
    def __init__(self, model):
        self.model = model

    def __getitem__(self, index):
        return self.model(inputs()).detach(), self.model[0].weight.detach() * 2


def loader(model, reference, row):
    options = {"batch_size": None, "sampler": [0], "num_workers": 1, "multiprocessing_context": "spawn"}
    ((output, doubled),) = torch.utils.data.DataLoader(Outputs(model), **options)
    assert_close(output, reference.model(inputs()))
    assert_equal(doubled, reference.model[0].weight * 2)


def share_then_convert(model, reference, row):
    mask = {"0.weight": model[0].weight.mask().triu(), "2.weight": model[2].weight.mask()}
    st.sparsify(model.share_memory(), mask)
    assert all(p.is_shared() for p in model.parameters())
    run_ranks(one_step, model, world=1)
    assert_stepped_once(model, Reference(reference.model, mask))
    assert all(p.is_shared() for p in st.densify(model).parameters())
    assert all(p.is_shared() for p in st.sparsify(model, mask).parameters())


def convert_beside_a_worker(model, reference, row):
    context = multiprocessing.get_context("fork")
    model.share_memory()
    ours, theirs = context.Pipe()
    worker = context.Process(target=theirs.recv, daemon=True)
    worker.start()
    try:
        for convert in (partial(st.sparsify, mask={"2.weight": model[2].weight.mask().triu()}), st.densify):
            with row.attempt(model):
                convert(model)
            convert(copy.deepcopy(model))
    finally:
        ours.send(None)
        worker.join()


ROWS = [
    Row("torch", "passing a model to `mp.spawn`", spawn),
    Row("torch", "a model in spawned `DataLoader` workers", loader),
    Row("torch", "`sparsify` or `densify` after `share_memory()`", share_then_convert),
    Row(
        "torch",
        "`sparsify` or `densify` of a shared model while a worker runs",
        convert_beside_a_worker,
        Verdict.REFUSED,
        "copy.deepcopy(model)",
    ),
]
