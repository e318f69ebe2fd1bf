"""Running the manual's fragments on ranks. Each name that one takes for granted is made when it is read."""

import os

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel

import sparsetensor as st
from examples.byte_gpt import GPT
from sparsetensor.integrations.huggingface import save_pretrained
from tests.distributed.modes import config
from tests.integrations.stages import packed_twins


def _packed(model):
    return st.sparsify(model, st.pruning.random(model, 0.8))


def _layer():
    return _packed(nn.Linear(8, 8))


class _Names(dict):
    def __missing__(self, name):
        self[name] = {
            "model": lambda: _packed(GPT(2, 16, 2, 8)),
            "own_layers": _layer,
            "mlp": lambda: nn.Sequential(_layer(), nn.GELU(), _layer()),
            "mask": lambda: st.pruning.random(self.get("own_layers") or self["model"], 0.9),
            "ddp": lambda: DistributedDataParallel(self["model"]),
            "pipe": lambda: st.pipeline.Pipeline([_layer, _layer], nn.MSELoss()),
            "optimizer": lambda: torch.optim.SGD(self["pipe"].parameters()),
            "scaler": lambda: torch.amp.GradScaler("cpu", 4),
        }[name]()
        return self[name]


def run_fragments(rank, fragments, folder):
    os.chdir(folder)
    save_pretrained(packed_twins("tied llama")[0], "packed-folder")
    torch.distributed.barrier()
    given = {name: getattr(st.distributed, name) for name in st.distributed.__all__}
    given |= {kind.__name__: kind for kind in (DistributedDataParallel, PipelineStage, Schedule1F1B)}
    given |= {"torch": torch, "st": st, "rank": rank, "stages": 2, "device": torch.device("cpu")}
    given |= dict(zip(("inputs", "targets", "hidden"), torch.randn(3, 16, 8)), loss_fn=nn.MSELoss())
    given |= {"replicas": 1, "shards": 1, "input_ids": torch.randint(3, 64, (4, 8))}
    given["config"] = config(vocab_size=64)
    for fragment in fragments:
        exec(fragment, given, names := _Names())
        if "ddp" in names:
            names["ddp"](torch.randint(256, (2, 9))).backward()
            assert isinstance(names["model"].head.weight.grad, st.SparseTensor)
        if "message" in names:
            assert torch.equal(names["message"]["hidden"], given["hidden"])
        if "pipe" in names:
            names["pipe"].close()
