"""Masks that know the layers: what is pruned, where its inputs lie, and which tokens count."""

import copy
import warnings
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as s
from torch import nn

import sparsetensor as st
from sparsetensor.pruning.layer_inputs import patch_rows
from sparsetensor.pruning.layouts import layouts_of

from .models import padded, sentences, tiny

pruning = st.pruning


def squared_output(model, batch):
    output = model(**batch) if isinstance(batch, dict) else model(batch)
    return getattr(output, "logits", output).square().mean()


def packed_names(model):
    return {name for name, parameter in model.named_parameters() if isinstance(parameter, st.SparseTensor)}


def first_ticket(model, **selectors):
    bird = pruning.EarlyBird(model, 0.5, window=1, budget="uniform", **selectors)
    return bird.step() or bird.step()


def packed_by(make_pruner, model, **selectors):
    make_pruner(model, 0.5, end=200, **selectors)
    return packed_names(model)


def one_shot_methods(batch, sparsity=0.5):
    return {
        "magnitude": partial(pruning.magnitude, sparsity=sparsity, budget="uniform"),
        "random": partial(pruning.random, sparsity=sparsity),
        "snip": partial(
            pruning.snip, sparsity=sparsity, batches=[batch], loss_fn=squared_output, budget="uniform"
        ),
        "wanda": partial(pruning.wanda, sparsity=sparsity, batches=[batch]),
    }


def chosen_by_each_method(model, batch, **selectors):
    """Return the names that the functions of `st.pruning` prune, after checking that they agree."""
    methods = [*one_shot_methods(batch).values(), partial(pruning.n_of_m, n=1, m=1)]
    pruners = first_ticket, partial(packed_by, pruning.Gradual), partial(packed_by, pruning.RigL)
    methods += [partial(pruner, include="*") for pruner in pruners]  # That adds the embeddings and the head.
    selectors = {key: value for key, value in selectors.items() if value is not None}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no batch reaches")
        first, *others = (
            set(method(copy.deepcopy(model).requires_grad_(), **selectors)) for method in methods
        )
    assert all(names == first for names in others)
    return first


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "mixtral"])
def test_padding_does_not_count(family, side):
    model, texts = tiny(family), sentences()
    alone = pruning.wanda(model, 0.5, [text[None] for text in texts])
    together = pruning.wanda(model, 0.5, [padded(texts, side)])
    assert all(torch.equal(keep, together[name]) for name, keep in alone.items())
    unmarked = pruning.wanda(model, 0.5, [padded(texts, side)["input_ids"]])
    assert not all(torch.equal(keep, unmarked[name]) for name, keep in alone.items())


def test_padding_does_not_count_in_a_tuple_or_for_a_decoder():
    model, texts = tiny("bert"), sentences()
    alone = pruning.wanda(model, 0.5, [text[None] for text in texts])
    together = pruning.wanda(model, 0.5, [tuple(padded(texts).values())])
    assert all(torch.equal(keep, together[name]) for name, keep in alone.items())

    model, answers = tiny("t5"), texts[::-1]
    pairs = [{"input_ids": text[None], "labels": answer[None]} for text, answer in zip(texts, answers)]
    labels = nn.utils.rnn.pad_sequence(answers, batch_first=True, padding_value=-100)
    alone, together = (pruning.wanda(model, 0.5, b) for b in (pairs, [padded(texts) | {"labels": labels}]))
    assert all(torch.equal(keep, together[name]) for name, keep in alone.items())


def test_padding_that_cannot_be_cut_off_is_named():
    class Model(nn.Linear):
        def forward(self, x, attention_mask, patches):
            return super().forward(x)

    batch = {"x": torch.randn(2, 3, 4), "attention_mask": torch.ones(2, 3).tril(), "patches": torch.ones(7)}
    with pytest.warns(st.SparsityWarning, match="the padding counts"):
        pruning.wanda(Model(4, 4), 0.5, [batch])


EXPERTS = [("mixtral", 2), ("gpt_oss", 1), ("llama4", 1), ("jetmoe", 2)]


def fused(model):
    return {name: weight for name, weight in model.named_parameters() if weight.dim() == 3}


@pytest.mark.parametrize(("family", "input_dim"), EXPERTS)
def test_groups_lie_along_an_experts_inputs(family, input_dim):
    model, batch = tiny(family), torch.randint(64, (4, 32))
    methods = [pruning.n_of_m, *one_shot_methods(batch, "2:4").values()]
    for mask in (method(model) for method in methods):
        assert fused(model)
        for name in fused(model):
            assert (mask[name].movedim(input_dim, -1).unflatten(-1, (-1, 4)).sum(-1) == 2).all()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize(("family", "input_dim"), EXPERTS[:2])
def test_wanda_scores_each_expert_by_its_own_tokens(family, input_dim, implementation, packed):
    model, batch = tiny(family, num_hidden_layers=1).float(), torch.randint(64, (4, 32))
    model.set_experts_implementation(implementation)
    experts, seen = model.model.layers[0].mlp.experts, []
    with experts.register_forward_pre_hook(lambda _, args: seen.extend(args)), torch.no_grad():
        model(batch)
    name, weight = "model.layers.0.mlp.experts.gate_up_proj", experts.gate_up_proj.detach().clone()
    if packed:
        st.sparsify(model, {name: torch.ones_like(weight)})
    by_rows = pruning.wanda(model, 0.5, [batch], budget="row", power=1)[name].movedim(input_dim, -1)
    by_experts = pruning.wanda(model, 0.5, [batch], power=1)[name].movedim(input_dim, -1)
    tokens, routes = seen[:2]
    for expert, matrix in enumerate(weight.movedim(input_dim, -1)):
        scores = matrix.abs() * tokens[(routes == expert).any(1)].norm(dim=0)
        assert torch.equal(by_rows[expert], scores > scores.median(1, keepdim=True).values)
        assert torch.equal(by_experts[expert], scores > scores.median())


def test_wanda_sees_the_inputs_of_torchs_attention():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).double()
    x = torch.randn(3, 5, 8, dtype=torch.float64) * torch.arange(1, 9)
    scores = layer.self_attn.in_proj_weight.abs() * x.norm(dim=(0, 1))
    with torch.inference_mode():
        mask = pruning.wanda(layer, 0.5, [x], power=1)
    assert torch.equal(mask["self_attn.in_proj_weight"], scores > scores.median())

    attention, memory = layer.self_attn, x.flip(-1)
    norms = torch.stack([part.norm(dim=(0, 1)) for part in (x, memory, memory)]).repeat_interleave(8, 0)
    scores = attention.in_proj_weight.abs() * norms
    mask = pruning.wanda(attention, 0.5, [(x, memory, memory)], power=1)
    assert torch.equal(mask["in_proj_weight"], scores > scores.median())


@pytest.mark.parametrize("method", ["wanda", "snip"])
def test_what_no_batch_reaches_is_named_and_ranked_by_magnitude(method):
    model = tiny("llava")
    with pytest.warns(st.SparsityWarning, match=r"no batch reaches 'model\.vision_tower\..* more, so"):
        mask = one_shot_methods(torch.randint(60, (2, 8)))[method](model)
    by_magnitude = pruning.magnitude(model, 0.5, budget="uniform", include="vision_tower")
    assert all(torch.equal(keep, mask[name]) for name, keep in by_magnitude.items())

    model = tiny("mixtral", num_hidden_layers=1)
    with pytest.warns(st.SparsityWarning, match=r"no batch reaches '.*experts\.gate_up_proj\[\d\]'"):
        mask = one_shot_methods(torch.tensor([[1]]))[method](model)
    assert all(mask[name].flatten(1).any(1).all() for name in fused(model) if method == "wanda")


@pytest.mark.parametrize("sparsity", [0.5, "2:4"])
def test_nothing_that_is_pruned_comes_back(sparsity):
    model, x = nn.Sequential(nn.Linear(16, 16)), torch.randn(9, 16)
    before = st.sparsify(model, pruning.random(model, 0.7, seed=3))[0].weight.mask()
    for method in (*one_shot_methods(x, sparsity).values(), pruning.n_of_m, first_ticket):
        with pytest.warns(st.SparsityWarning, match=r"stay pruned.*'0\.weight'.*densify"):
            keep = method(model)["0.weight"]
        assert not (keep & ~before).any() and keep.sum() > 0.8 * before.sum()
    assert pruning.n_of_m(st.densify(model))["0.weight"].sum() == 128


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("dim", [0, 1, None])
def test_a_gain_is_left_alone(dim):
    x = torch.randn(9, 8) * torch.arange(1, 9)
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(8, 12), dim=dim))
    assert chosen_by_each_method(model, x) == {"0.parametrizations.weight.original1"}
    old = nn.utils.weight_norm(nn.Linear(8, 12), dim=dim)
    scores = old.weight_v.abs() * x.norm(dim=0)
    ((name, keep),) = pruning.wanda(old, 0.5, [x], power=1).items()
    assert name == "weight_v" and torch.equal(keep, scores > scores.median())


@pytest.mark.parametrize(
    ("family", "left_alone"),
    [
        ("mamba", {"A_log"}),
        ("gpt_oss", {"gate_up_proj_bias", "down_proj_bias"}),
        ("vit", {"cls_token", "position_embeddings"}),
        ("marian", {"embed_positions"}),
        ("gpt2", set()),
    ],
)
def test_defaults_take_only_the_matrices_of_products_and_embeddings(family, left_alone):
    model, ids = tiny(family), torch.randint(60, (4, 16))
    batch = {
        "vit": torch.randn(2, 3, 16, 16).double(),
        "marian": {"input_ids": ids, "decoder_input_ids": ids},
    }
    chosen = chosen_by_each_method(model, batch.get(family, ids))
    others = {name for name, parameter in model.named_parameters() if parameter.dim() >= 2} - chosen
    assert {name.removesuffix(".weight").rpartition(".")[2] for name in others} == left_alone
    if left_alone:
        assert set(pruning.magnitude(model, 0.5, budget="uniform", include=iter(left_alone))) == others


def test_a_users_own_matrix_is_pruned_and_a_norm_is_not():
    model = nn.LayerNorm((4, 4))
    model.A, model.pos_embed = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(1, 4, 4))
    assert set(pruning.magnitude(model, 0.5)) == {"A"}


@pytest.mark.parametrize("include", [None, "Linear", "layers.0"])
def test_adapters_are_left_alone(include):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "embed_tokens"])
    model = peft.get_peft_model(tiny("llama", tie_word_embeddings=False), config)
    chosen = chosen_by_each_method(model, torch.randint(64, (2, 8)), include=include)
    assert any("q_proj.base_layer" in name for name in chosen) and not any("lora" in name for name in chosen)
    assert all("lora_A" in name for name in pruning.magnitude(model, 0.5, include="lora_A"))


def test_selectors_as_published_recipes_write_them():
    model = tiny("llama", tie_word_embeddings=False)
    chosen = chosen_by_each_method(model, torch.randint(64, (2, 8)), include="Linear", exclude="re:.*lm_head")
    assert chosen == {name for name, _ in model.named_parameters() if "_proj" in name}
    assert len(pruning.magnitude(model, 0.5, include=["LlamaMLP", r"re:model\.layers\.0\..*[qk]_proj$"])) == 8
    with pytest.raises(ValueError, match=r"exclude has 're:\*head', which is not a regular expression"):
        pruning.magnitude(model, 0.5, exclude="re:*head")
    with pytest.raises(ValueError, match="include names 're:head', which the model lacks"):
        pruning.magnitude(model, 0.5, include="re:head")


@pytest.mark.parametrize("sparsity", ["4:2", "0:4", "2-4", "0.5", "2:4:8"])
def test_a_wrong_pattern(sparsity):
    with pytest.raises(ValueError, match='"n:m", which keeps n of every m'):
        pruning.magnitude(nn.Linear(8, 8), sparsity)


def test_an_early_birds_history_that_had_a_gain_goes_on_with_it():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(8, 12))
    masks = [torch.zeros(14, dtype=torch.uint8)]
    version_1 = {"version": 1, "of": ["magnitude", 0.5, [12, 96]], "masks": masks, "distances": [[]]}
    bird = pruning.EarlyBird(model, 0.5, window=1, budget="uniform")
    bird.load_state_dict(version_1)
    assert len(bird.step() or bird.step()) == 2
    with pytest.raises(ValueError, match="its number of weights is 2"):
        pruning.EarlyBird(model, 0.5, window=1, budget="uniform").load_state_dict(bird.state_dict())


@given(s.integers(1, 3), s.integers(1, 2), s.sampled_from([0, 1, "same", "valid"]), s.booleans(), s.data())
def test_patches_times_matrices_is_the_convolution(dims, groups, padding, batched, data):
    kernel, dilation, stride = (data.draw(s.tuples(*[s.integers(1, most)] * dims)) for most in (3, 2, 2))
    mode = data.draw(s.sampled_from(["zeros", "reflect", "circular"]))
    stride = 1 if padding == "same" else stride
    conv = getattr(nn, f"Conv{dims}d")(4, 6, kernel, stride, padding, dilation, groups, False, mode).double()
    x = torch.randn(*[2] * batched, 4, *[6] * dims, dtype=torch.float64)
    layout = layouts_of(conv)[id(conv.weight)]
    matrices = layout.matrices(conv.weight)
    assert torch.equal(layout.from_matrices(matrices, conv.weight.shape), conv.weight)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same'")
        expected = conv(x).movedim(-1 - dims, -1).reshape(-1, 6)
    torch.testing.assert_close((patch_rows(layout, x) @ matrices.mT).transpose(0, 1).flatten(1), expected)
