"""Adapters that `keep_sparse` makes, against the formula `W + (BA) * mask` on dense tensors."""

import copy
import json

import peft
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as some
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import sparsetensor as st
from sparsetensor.integrations.huggingface import from_pretrained, save_pretrained
from sparsetensor.integrations.peft import keep_sparse
from tests.integrations.language_models import NAMES, TOKENS, language_model, logits
from tests.processes import ROOT, run_python
from tests.reference import (
    DEVICE,
    DTYPES,
    assert_close,
    assert_equal,
    assert_same_state,
    masks_of,
    through_a_file,
)

pytestmark = pytest.mark.filterwarnings("error::sparsetensor.SparsityWarning")


def config(**options):
    """B is random too, so that the adapter has an effect from the start."""
    return keep_sparse(
        LoraConfig(**{"r": 3, "target_modules": "all-linear", "init_lora_weights": False} | options)
    )


def packed(name, dtype=torch.float64, sparsity=0.5):
    model = language_model(name, dtype=dtype)
    return st.sparsify(model, st.pruning.magnitude(model, sparsity, budget="uniform", exclude=[nn.Embedding]))


def one_layer(is_conv1d=False, shape=(10, 14), density=0.5, dtype=torch.float64, **options):
    inputs, outputs = shape
    layer = (Conv1D(outputs, inputs) if is_conv1d else nn.Linear(inputs, outputs)).to(DEVICE, dtype)
    st.sparsify(layer, {"weight": torch.rand(layer.weight.shape) < density})
    model = get_peft_model(nn.Sequential(layer), config(target_modules=["0"], **options))
    return model, model.base_model.model[0]


def by_the_formula(layer, x, dropped=None):
    weight, mask = layer.base_layer.weight.to_dense(), layer.base_layer.weight.mask()
    weight, mask = (weight.t(), mask.t()) if layer.fan_in_fan_out else (weight, mask)
    out = F.linear(x, weight, layer.base_layer.bias)
    for name in layer.active_adapters:
        a, b = layer.lora_A[name], layer.lora_B[name]
        out = (
            out
            + F.linear(x if dropped is None else dropped, b.weight @ a.weight * mask, b.bias)
            * layer.scaling[name]
        )
    return out


def assert_same_results(model, ours, theirs, x):
    leaves, grad = [x, *(p for p in model.parameters() if p.requires_grad)], torch.randn_like(ours)
    assert_close(ours, theirs, 256)
    for actual, expected in zip(
        *(torch.autograd.grad(out, leaves, grad) for out in (ours, theirs)), strict=True
    ):
        assert_close(actual, expected, 256)


@given(
    seed=some.integers(0, 2**16),
    is_conv1d=some.booleans(),
    shape=some.tuples(some.integers(1, 70), some.integers(1, 70)),
    tokens=some.sampled_from([(1,), (), (0,), (3, 11)]),
    density=some.sampled_from([0, 0.02, 0.5, 1]),
    options=some.fixed_dictionaries(
        {"r": some.integers(1, 20), "use_rslora": some.booleans(), "lora_bias": some.booleans()}
    ),
    trains_base=some.booleans(),
    dropout=some.sampled_from([0, 0.3]),
)
def test_outputs_and_gradients_follow_the_formula(
    seed, is_conv1d, shape, tokens, density, options, trains_base, dropout
):
    torch.manual_seed(seed)
    model, layer = one_layer(is_conv1d, shape, density, lora_dropout=dropout, **options)
    layer.base_layer.requires_grad_(trains_base)
    x = torch.randn(*tokens, shape[0], dtype=torch.float64, device=DEVICE, requires_grad=True)
    torch.manual_seed(seed)
    ours = model(x)
    torch.manual_seed(seed)
    assert_same_results(model, ours, by_the_formula(layer, x, F.dropout(x, dropout)), x)


@settings(max_examples=settings().max_examples * 2 // 5)
@given(
    seed=some.integers(0, 2**16),
    name=some.sampled_from(NAMES),
    dtype=some.sampled_from(DTYPES),
    sparsity=some.sampled_from([0.5, 0.98, "2:4"]),
    ranks=some.lists(some.integers(1, 9), min_size=1, max_size=2),
    safe_merge=some.booleans(),
)
def test_a_merge_is_exact_keeps_the_masks_and_can_be_undone(seed, name, dtype, sparsity, ranks, safe_merge):
    base = packed(name, dtype, sparsity)
    torch.manual_seed(seed)
    model = get_peft_model(copy.deepcopy(base), config(r=ranks[0]))
    for rank in ranks[1:]:
        model.add_adapter("second", config(r=rank, lora_alpha=2))
        model.base_model.set_adapter(["default", "second"])
    unmerged = logits(model)
    assert not torch.equal(unmerged, logits(base))
    model.merge_adapter(safe_merge=safe_merge)
    assert_equal(logits(model), unmerged)
    with model.disable_adapter():  # This unmerges.
        assert_equal(logits(model), logits(base))
    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert_equal(logits(merged), unmerged)
    assert masks_of(merged) == masks_of(base)


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_backward_holds_nothing_of_the_weights_size(dropout):
    model, layer = one_layer(shape=(64, 64), r=2, lora_dropout=dropout)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    ):
        model(torch.randn(3, 64, dtype=torch.float64, device=DEVICE, requires_grad=True))
    others = [tensor for tensor in saved if tensor is not layer.base_layer.weight]
    assert others and max(tensor.numel() for tensor in others) <= 3 * 64


@pytest.mark.parametrize("how", ["hook", "subclass", "mixed batch", "compile", "func", "checkpoint"])
def test_other_ways_to_call_a_layer(how):
    model, layer = one_layer()
    x = torch.randn(4, 10, dtype=torch.float64, device=DEVICE, requires_grad=True)
    expected, base = by_the_formula(layer, x), layer.base_layer(x)
    if how == "hook":
        layer.base_layer.register_forward_hook(lambda module, inputs, out: 2 * out)
    if how == "subclass":
        layer.base_layer.__class__ = type(
            "Doubled", (nn.Linear,), {"forward": lambda s, x: 2 * nn.Linear.forward(s, x)}
        )
    if how in ("hook", "subclass"):
        ours, expected = model(x), expected + base
    elif how == "mixed batch":
        ours = model.eval()(x, adapter_names=["default", "__base__", "default", "__base__"])
        expected = torch.where(torch.arange(4, device=DEVICE)[:, None] % 2 == 0, expected, base)
    elif how == "func":
        ours = torch.func.vmap(model)(x)
    elif how == "checkpoint":
        ours = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
    else:
        ours = torch.compile(model, backend="aot_eager")(x)
    assert_same_results(model, ours, expected, x)


def test_autocast_multiplies_in_its_dtype_and_gives_float32_gradients():
    model, layer = one_layer(dtype=torch.float32)
    x, factor = torch.randn(40, 10, device=DEVICE), layer.lora_A["default"].weight
    with torch.autocast(DEVICE.type, torch.bfloat16):
        ours = model(x)
        assert ours.dtype == torch.bfloat16
        (actual,) = torch.autograd.grad(ours.float().square().sum(), factor)
        assert_equal(copy.deepcopy(model).merge_and_unload()(x), ours)
    (expected,) = torch.autograd.grad(by_the_formula(layer, x).square().sum(), factor)
    assert actual.dtype == torch.float32 and (actual - expected).norm() < 0.02 * expected.norm()


def test_a_merge_between_forward_and_backward_is_an_error():
    model, _ = one_layer()
    out = model(torch.randn(2, 10, dtype=torch.float64, device=DEVICE))
    model.merge_adapter()
    with pytest.raises(RuntimeError, match="changed between forward and backward"):
        out.sum().backward()


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_adapter_remembers_that_it_is_sparse(name, tmp_path):
    save_pretrained(packed(name), tmp_path / "base")
    model = get_peft_model(from_pretrained(tmp_path / "base").to(DEVICE), config(task_type="CAUSAL_LM"))
    model.save_pretrained(tmp_path / "adapter")
    expected = logits(model)
    second = PeftModel.from_pretrained(packed(name), tmp_path / "adapter", adapter_name="other")
    second.load_adapter(tmp_path / "adapter", "again")
    second.add_weighted_adapter(["other", "again"], [0.5, 0.5], "joined", combination_type="cat")
    second.set_adapter("joined")
    assert_close(logits(second), expected, 256)
    for loaded in (
        PeftModel.from_pretrained(packed(name), tmp_path / "adapter"),
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        through_a_file(model, weights_only=False),
    ):
        assert_equal(logits(loaded.to(DEVICE)), expected)
    save_pretrained(merged := model.merge_and_unload(), tmp_path / "merged")
    assert_same_state(from_pretrained(tmp_path / "merged").to(DEVICE), merged)
    assert_equal(logits(merged), expected)


def test_a_saved_adapter_notices_another_base(tmp_path):
    shared = config()
    for sparsity in (0.7, 0.5):  # One config may serve several models.
        get_peft_model(packed("llama", sparsity=sparsity), shared).save_pretrained(tmp_path)
    PeftModel.from_pretrained(packed("llama"), tmp_path)
    with pytest.raises(ValueError, match=r"trained on a pruned model, and .*q_proj' is dense here"):
        PeftModel.from_pretrained(language_model("llama"), tmp_path)
    with pytest.warns(st.SparsityWarning, match="under other masks"):
        PeftModel.from_pretrained(packed("llama", sparsity=0.7), tmp_path)


@pytest.mark.slow
def test_without_the_import_an_adapter_does_not_load(tmp_path):
    one_layer()[0].save_pretrained(tmp_path)
    run_python(f"""
        import peft, pytest, torch
        with pytest.raises(KeyError, match="SPARSETENSOR_LORA"):
            peft.PeftModel.from_pretrained(torch.nn.Sequential(torch.nn.Linear(10, 14)), {str(tmp_path)!r})
    """)


def test_a_stored_adapter_still_loads_and_a_newer_one_is_refused(tmp_path):
    fixtures = ROOT / "tests" / "fixtures"
    base = from_pretrained(
        fixtures / "folder_v1" / "saved", dtype=torch.float64, experts_implementation="eager"
    )
    loaded = PeftModel.from_pretrained(base, fixtures / "adapter_v1")
    expected = torch.tensor(
        json.loads((fixtures / "adapter_v1" / "logits.json").read_text()), dtype=torch.float64
    )
    torch.testing.assert_close(loaded(torch.tensor([[1, 2, 3]])).logits[0], expected, rtol=0, atol=1e-6)
    stored = json.loads((fixtures / "adapter_v1" / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(stored | {"sparsetensor_version": 2}))
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        peft.PeftConfig.from_pretrained(tmp_path)


def test_a_layer_that_is_not_pruned_gets_plain_lora_until_it_is():
    start = language_model("llama")
    torch.manual_seed(1)
    ours = get_peft_model(copy.deepcopy(start), config())
    torch.manual_seed(1)
    theirs = get_peft_model(start, LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False))
    assert_equal(logits(ours), logits(theirs))
    st.sparsify(ours, st.pruning.magnitude(ours, 0.5, exclude=[nn.Embedding]))
    assert_equal(logits(ours), logits(copy.deepcopy(ours).merge_and_unload()))
    with pytest.raises(RuntimeError, match="made dense"):
        st.densify(ours)(TOKENS[:1].to(DEVICE))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "olora"},
        {"init_lora_weights": "mica"},
        {"target_parameters": ["weight"]},
        {"alora_invocation_tokens": [3]},
        {"use_qalora": True},
    ],
)
def test_options_that_cannot_keep_a_mask_are_refused_by_name(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}.* cannot be kept sparse"):
        config(**option)


def test_models_and_methods_that_cannot_keep_a_mask_are_refused():
    with pytest.raises(TypeError, match="not a AdaLoraConfig"):
        keep_sparse(peft.AdaLoraConfig(total_step=10))
    with pytest.raises(ValueError, match=r"'model.embed_tokens' is a Embedding"):
        get_peft_model(packed("llama"), config(target_modules=["embed_tokens"]))
    with pytest.raises(ValueError, match="pruned but not packed"):
        get_peft_model(st.densify(packed("llama")), config())
    with pytest.raises(ValueError, match=r"each must be: pass keep_sparse\(config\)"):
        get_peft_model(packed("llama"), config()).add_adapter("plain", LoraConfig())
    with pytest.raises(ValueError, match="keep_sparse"):
        get_peft_model(packed("llama"), LoraConfig()).add_adapter("sparse", config())


@pytest.mark.parametrize("is_conv1d", [False, True])
def test_the_delta_weight_is_what_a_merge_adds(is_conv1d):
    model, layer = one_layer(is_conv1d)
    before, delta = layer.base_layer.weight.to_dense(), layer.get_delta_weight("default")
    model.merge_adapter()
    assert_close(before + delta, layer.base_layer.weight, 2**30)  # The factors are in float32.


def test_adapters_that_are_joined_by_an_svd_give_their_weighted_sum():
    model, layer = one_layer()
    model.add_adapter("other", config(target_modules=["0"]))
    expected = 0.7 * layer.get_delta_weight("default") + 0.3 * layer.get_delta_weight("other")
    model.add_weighted_adapter(["default", "other"], [0.7, 0.3], "joined", "svd", svd_rank=6)
    assert_close(layer.get_delta_weight("joined").float(), expected.float(), 64)


def test_a_plain_and_a_sparse_adapter_are_not_hot_swapped(tmp_path):
    from peft.utils.hotswap import hotswap_adapter

    plain = LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    models = {
        "plain": get_peft_model(packed("llama"), plain),
        "sparse": get_peft_model(packed("llama"), config()),
    }
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    for model, other in zip(models.values(), reversed(models)):
        before = logits(model)
        with pytest.raises(ValueError, match="keep_sparse"):
            hotswap_adapter(model, tmp_path / other, "default")
        assert_equal(logits(model), before)
    another = get_peft_model(packed("llama"), config(lora_alpha=3))
    hotswap_adapter(another, tmp_path / "sparse", "default")
    assert_equal(logits(another), logits(models["sparse"]))
