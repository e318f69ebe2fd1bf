"""PEFT's initialisations and merges."""

import copy
from functools import partial

import torch

import sparsetensor as st
from tests.reference import assert_close, masks_of, sgd, step

from .row import DENSIFY_FIRST, Row, Verdict, inputs


def x():
    return inputs().float()


def adapt(model, kind="LoraConfig", **options):
    import peft

    torch.manual_seed(0)
    config = getattr(peft, kind)(target_modules=["0", "2"], **options)
    _prepare(model, config)
    return peft.get_peft_model(model, config)


def _prepare(model, config):
    """Run the model on data, for the initialisations that ask for it."""
    from peft.tuners import lora
    from peft.tuners.lora import astra, corda

    init = getattr(config, "init_lora_weights", None)
    data = torch.randn(1, 64, 16)
    if init == "corda":
        config.corda_config = lora.config.CordaConfig()
        corda.preprocess_corda(model, config, run_model=lambda: model(data))
    elif init == "astra":
        config.astra_config = lora.config.AstraConfig()
        astra.preprocess_astra(model, config, run_model=lambda: model(data))
    elif init == "lora_ga":
        config.lora_ga_config = lora.config.LoraGAConfig()
        lora.preprocess_loraga(model, config, train_step=lambda: model(data).square().sum().backward())


def fit(model):
    optimizer = sgd(parameter for parameter in model.parameters() if parameter.requires_grad)
    for _ in range(2):
        step(model, optimizer, x().to(next(model.parameters()).dtype))
    return model


def initialise(inits, model, reference, row):
    for init in inits:
        for dtype in (torch.float32, torch.bfloat16) if init in ("pissa", "olora") else (torch.float32,):
            ours, theirs = (copy.deepcopy(one).to(dtype) for one in (model, reference.model))
            with row.attempt(ours):
                adapted = adapt(ours, r=2, init_lora_weights=init)
            if row.verdict is Verdict.REFUSED:
                adapted = adapt(st.densify(ours), r=2, init_lora_weights=init)
            expected = adapt(theirs, r=2, init_lora_weights=init)
            ulps = 256 if dtype is torch.float32 else 4
            assert_close(fit(adapted)(x().to(dtype)), fit(expected)(x().to(dtype)), ulps)


def train_and_merge(adapters, model, reference, row):
    for options in adapters:
        ours, theirs = (fit(adapt(copy.deepcopy(one).float(), **options)) for one in (model, reference.model))
        with torch.no_grad():
            expected = theirs(x())
            assert_close(ours(x()), expected, ulps=256)
            with row.attempt(ours):
                merged = ours.merge_and_unload()
            if row.verdict is Verdict.REFUSED:
                assert_close(ours(x()), expected, ulps=256)
                merged = st.densify(ours).merge_and_unload()
            else:
                assert masks_of(merged) == masks_of(model)
            assert_close(merged(x()), expected, ulps=256)


def merge_into_trainable(model, reference, row):
    adapted = adapt(model.float(), r=2, init_lora_weights=False).requires_grad_()
    for safe_merge in (False, True):
        with row.attempt(adapted):
            adapted.merge_adapter(safe_merge=safe_merge)


def combine_adapters(model, reference, row):
    outputs = []
    for one in (model, reference.model):
        adapted = adapt(one.float(), r=2, init_lora_weights=False)
        adapted.add_adapter("other", copy.deepcopy(adapted.peft_config["default"]))
        for kind in ("cat", "linear", "svd", "ties", "dare_linear"):
            adapted.add_weighted_adapter(["default", "other"], [0.7, 0.3], kind, kind, density=0.5)
            adapted.set_adapter(kind)
            outputs.append(adapted(x()))
    assert_close(torch.stack(outputs[:5]), torch.stack(outputs[5:]), ulps=256)


def _initialises(*inits):
    return f"`init_lora_weights` of {', '.join(f'`{init!r}`' for init in inits)}", partial(initialise, inits)


_ADDING = [
    {"r": 2},
    {"r": 2, "use_dora": True},
    {"kind": "AdaLoraConfig", "total_step": 10},
    {"kind": "LoHaConfig"},
    {"kind": "LoKrConfig"},
    {"kind": "OFTConfig", "r": 0, "oft_block_size": 4},
    {"kind": "VeraConfig", "r": 4},
]
ROWS = [
    Row("PEFT", *_initialises(True, False, "gaussian", "eva", "orthogonal", "mica", "nora")),
    Row(
        "PEFT", *_initialises("pissa", "pissa_niter_4", "olora", "corda", "astra", "lora_ga"), *DENSIFY_FIRST
    ),
    Row(
        "PEFT",
        "merging LoRA, DoRA, AdaLoRA, LoHa, LoKr, OFT or VeRA",
        partial(train_and_merge, _ADDING),
        *DENSIFY_FIRST,
        note="Training them works, and LoRA under `keep_sparse` merges packed",
    ),
    Row("PEFT", "merging LoRA into a base that is not frozen", merge_into_trainable, *DENSIFY_FIRST),
    Row(
        "PEFT",
        "training and merging IA3 or HiRA, which multiply the weight",
        partial(
            train_and_merge,
            [{"kind": "IA3Config", "feedforward_modules": ["2"]}, {"kind": "HiraConfig", "r": 2}],
        ),
    ),
    Row("PEFT", "`add_weighted_adapter`", combine_adapters),
]
