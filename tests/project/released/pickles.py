"""Every kind of pickle that names a path in the package: how to make one, and how to use it once loaded.

Each use returns plain tensors and numbers, and depends on no random number generator.
"""

import contextlib
import pickletools
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sparsetensor as st

from .process_group import single_rank


class Case(NamedTuple):
    """`make()` returns what is pickled. `use(loaded)` works with it, and returns the outcome."""

    make: Callable[[], object]
    use: Callable[[object], dict]


def paths_named_in(path):
    """Return the package's classes and functions that a file of `torch.save` names, from its opcodes."""
    with zipfile.ZipFile(path) as archive:
        (data,) = (archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    named = {argument for opcode, argument, _ in pickletools.genops(data) if opcode.name == "GLOBAL"}
    return {name.replace(" ", ":") for name in named if name.startswith("sparsetensor")}


def _dense_model():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)).double()


def _packed_model():
    model = _dense_model()
    return st.sparsify(model, st.pruning.magnitude(model, 0.5, budget="uniform"))


def _batch(number):
    return (torch.arange(48.0, dtype=torch.float64).square() + number).sin().view(6, 8)


def _loss(model, batch):
    return (model(batch) - 0.5).square().mean()


def _adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def _train(model, optimizer, steps, pruner=None):
    """Take the steps with these numbers. Returns whether the pruner changed the masks after each."""
    updated = []
    for number in steps:
        optimizer.zero_grad()
        _loss(model, _batch(number)).backward()
        optimizer.step()
        updated.append(pruner is not None and pruner.step(optimizer))
    return updated


def _weights(model):
    """Return each parameter as a plain tensor, and each packed one's mask."""
    parameters = dict(model.named_parameters())
    masks = {f"mask of {name}": p.mask() for name, p in parameters.items() if isinstance(p, st.SparseTensor)}
    return masks | {name: p.detach().to_dense().clone() for name, p in parameters.items()}


def _make_model():
    model = _packed_model()
    model[0].weight.note = "an attribute of the user's"
    model[2].weight.requires_grad_(False)
    _train(model, optimizer := _adamw(model), range(2))
    return model, optimizer


def _use_model(loaded):
    model, optimizer = loaded
    _train(model, optimizer, range(2, 4))
    moment = optimizer.state[model[0].weight]["exp_avg"]
    return _weights(model) | {"moment": moment.values(), "note": model[0].weight.note}


def _make_hook_state(state):
    model = _packed_model()
    with single_rank():
        st.distributed.register_comm_hook(ddp := DistributedDataParallel(model), state)
        _train(ddp, _adamw(model), range(3))
    return model, state


def _use_hook_state(loaded):
    model, state = loaded
    with single_rank():
        st.distributed.register_comm_hook(ddp := DistributedDataParallel(model), state)
        _train(ddp, _adamw(model), range(3, 6))
    return _weights(model) | {"bytes_sent": state.bytes_sent, "bytes_dense": state.bytes_dense}


def _make_awaiting_ddp():
    st.distributed.register_comm_hook(model := _packed_model())
    return model


def _use_awaiting_ddp(model):
    """The loaded hook does nothing, so the model takes a new one."""
    return _use_hook_state((model, st.distributed.PackedState()))


def _make_host_offload():
    model = _packed_model()
    options = {"bucket_size": 20, "max_grad_norm": 0.05, "lr": 0.01, "eps": 1e-3, "amsgrad": True}
    _train(
        model, optimizer := st.optim.HostOffload(model.parameters(), torch.optim.AdamW, **options), range(2)
    )
    model[0].bias.grad.fill_(torch.inf)
    optimizer.step()
    return model, optimizer


def _use_host_offload(loaded):
    model, optimizer = loaded
    _train(model, optimizer, range(2, 4))
    return _weights(model) | {"skipped_steps": optimizer.skipped_steps, "bucket_size": optimizer.bucket_size}


def _gradual(model):
    return st.pruning.Gradual(model, 0.8, start=1, end=7, every=2, initial=0.2, budget="global")


def _rigl(model, **options):
    st.sparsify(model, st.pruning.magnitude(model, 0.5, budget="uniform"))
    return st.pruning.RigL(model, end=20, every=3, fraction=0.4, **options)


def _make_pruner(make_pruner):
    pruner, optimizer = make_pruner(model := _dense_model()), _adamw(model)
    _train(model, optimizer, range(3), pruner)
    return model, optimizer, pruner


def _use_pruner(loaded):
    model, optimizer, pruner = loaded
    updated = _train(model, optimizer, range(3, 10), pruner)
    return _weights(model) | {"updated": updated, "steps": pruner.steps, "state": pruner.state_dict()}


def _use_random_regrowth(loaded):
    """Which weights grow is up to torch's generator, so this counts them."""
    model, optimizer, pruner = loaded
    before = model[0].weight.mask()
    updated = _train(model, optimizer, range(3, 6), pruner)
    return {"updated": updated, "nnz": model[0].weight.nnz, "grew": (model[0].weight.mask() > before).any()}


def _make_early_bird(**options):
    model = _dense_model()
    bird, optimizer = st.pruning.EarlyBird(model, 0.6, window=3, tolerance=0.15, **options), _adamw(model)
    for epoch in range(2):
        _train(model, optimizer, range(5 * epoch, 5 * epoch + 5))
        bird.step()
    return model, optimizer, bird


def _use_early_bird(loaded):
    model, optimizer, bird = loaded
    masks = []
    for epoch in range(2, 7):
        _train(model, optimizer, range(5 * epoch, 5 * epoch + 5))
        masks.append(bird.step())
    return {"masks": masks, "distances": bird.distances, "state": bird.state_dict()}


def _make_huggingface_callback():
    from sparsetensor.integrations.huggingface import PruningCallback

    model = _dense_model()
    return model, PruningCallback(_gradual(model))


def _use_huggingface_callback(loaded):
    from transformers import Trainer, TrainingArguments

    class WithLoss(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, batch):
            return {"loss": _loss(self.model, batch)}

    model, callback = loaded
    optimizer = _adamw(model)
    options = {
        "train_dataset": [{"batch": _batch(0)}],
        "optimizers": (optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1)),
        "callbacks": [callback],
    }
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, max_steps=8, max_grad_norm=0, use_cpu=True, save_strategy="no")
        Trainer(WithLoss(model), arguments, **options).train()
    return _weights(model) | {"steps": callback.pruner.steps}


def _make_model_of_huggingface_callback():
    model, callback = _make_huggingface_callback()
    _train(model, _adamw(model), range(3), callback.pruner)
    return model


def _use_model_of_huggingface_callback(model):
    """The loaded hook does nothing, so a dense state dict leaves the masks as they are."""
    model.load_state_dict({name: 2 * tensor.to_dense() for name, tensor in model.state_dict().items()})
    _train(model, _adamw(model), range(3, 5))
    return _weights(model)


def _make_lightning_callback():
    from sparsetensor.integrations.lightning import PruningCallback

    model, _, pruner = _make_pruner(_rigl)
    return model, PruningCallback(pruner)


def _use_lightning_callback(loaded):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return _loss(self.model, batch)

        def configure_optimizers(self):
            return _adamw(self)

    model, callback = loaded
    options = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    loader = torch.utils.data.DataLoader([_batch(number) for number in range(7)], batch_size=None)
    lightning.Trainer(max_epochs=1, callbacks=[callback], **options).fit(Module(model), loader)
    return _weights(model) | {"state": callback.state_dict()}


def _make_results():
    model, optimizer = _make_model()
    st.fallbacks(reset=True)
    model[0].weight.detach().cumsum(0)
    return st.summary(model, optimizer), st.fallbacks(), st.MaskError("no fit"), st.SparsityWarning("dropped")


def _use_results(loaded):
    summary, fallbacks, error, warning = loaded
    sizes = ["numel", "nnz", "packed_bytes", "dense_bytes"]
    return {
        "totals": [getattr(summary, field) for field in sizes],
        "rows": [[getattr(row, field) for field in ("name", "shape", *sizes)] for row in summary.rows],
        "ops": [[row.op, row.calls, row.dense_bytes, row.parameter] for row in fallbacks.rows],
        "printed": [str(one).replace("bytes per ", "bytes a ") for one in loaded],
        "kinds": [isinstance(error, st.MaskError), isinstance(warning, st.SparsityWarning)],
    }


def _make_on_values():
    model = _packed_model()
    optimizer = st.optim.OnValues(model.parameters(), torch.optim.AdamW, lr=0.01, eps=1e-3, amsgrad=True)
    _train(model, optimizer, range(2))
    return model, optimizer


def _use_on_values(loaded):
    model, optimizer = loaded
    _train(model, optimizer, range(2, 4))
    return _weights(model) | {"moment": optimizer.state[model[0].weight]["max_exp_avg_sq"].values()}


def _make_pretrained():
    """Return a tiny Llama that was loaded from a packed folder."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from sparsetensor.integrations.huggingface import from_pretrained, save_pretrained

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)).double()
    st.sparsify(model, st.pruning.magnitude(model, 0.5, budget="uniform"))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        save_pretrained(model, "packed")
        return from_pretrained("packed")


def _logits(model):
    # Llama's norms and rotations compute in float32, where CPUs may round differently.
    return model(input_ids=torch.arange(12).view(2, 6)).logits.detach().float()


def _use_pretrained(model):
    from sparsetensor.integrations.huggingface import from_pretrained, save_pretrained

    with tempfile.TemporaryDirectory() as folder:
        save_pretrained(model, folder)
        return _weights(from_pretrained(folder)) | {"logits": _logits(model)}


def _make_with_adapter():
    from peft import LoraConfig, get_peft_model

    from sparsetensor.integrations.peft import keep_sparse

    config = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return get_peft_model(_make_pretrained(), keep_sparse(config))


def _use_with_adapter(model):
    return {"logits": _logits(model)} | _weights(model.merge_and_unload())


CASES = {
    "model": Case(_make_model, _use_model),
    "packed_state": Case(
        lambda: _make_hook_state(st.distributed.PackedState(wire_dtype=torch.bfloat16)), _use_hook_state
    ),
    "topk_state": Case(
        lambda: _make_hook_state(st.distributed.TopKState(0.2, warmup_steps=1, method="exact")),
        _use_hook_state,
    ),
    "model_awaiting_ddp": Case(_make_awaiting_ddp, _use_awaiting_ddp),
    "host_offload": Case(_make_host_offload, _use_host_offload),
    "gradual": Case(partial(_make_pruner, _gradual), _use_pruner),
    "rigl": Case(partial(_make_pruner, _rigl), _use_pruner),
    "rigl_random": Case(partial(_make_pruner, partial(_rigl, regrow="random", seed=3)), _use_random_regrowth),
    "early_bird": Case(_make_early_bird, _use_early_bird),
    "results": Case(_make_results, _use_results),
    "on_values": Case(_make_on_values, _use_on_values),
    "early_bird_average": Case(partial(_make_early_bird, average=0.5), _use_early_bird),
    "pretrained": Case(_make_pretrained, _use_pretrained),
    "with_adapter": Case(_make_with_adapter, _use_with_adapter),
    "huggingface_callback": Case(_make_huggingface_callback, _use_huggingface_callback),
    "model_of_huggingface_callback": Case(
        _make_model_of_huggingface_callback, _use_model_of_huggingface_callback
    ),
    "lightning_callback": Case(_make_lightning_callback, _use_lightning_callback),
}
