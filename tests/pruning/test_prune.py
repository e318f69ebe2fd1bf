"""`st.prune` on whole models."""

import copy
import io
import itertools
import re
import signal
import weakref

import pytest
import torch
from torch import nn

import sparsetensor as st
from sparsetensor.model import convert
from sparsetensor.pruning.blockwise import plan, replay, walk
from sparsetensor.pruning.blockwise.layer_problem import LayerProblem
from sparsetensor.pruning.blockwise.sparsegpt import by_sparsegpt
from tests.reference import assert_same_state

from .models import padded, sentences, tiny


def prune(model, sparsity, batches, **options):
    return st.prune(model, sparsity, batches, progress=False, **options)


def packed(model):
    return {name: weight for name, weight in model.named_parameters() if isinstance(weight, st.SparseTensor)}


def mlp(widths=(16, 24, 24, 4)):
    layers = [module for pair in itertools.pairwise(widths) for module in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).double()


def rows(count=64, width=16):
    """Return inputs whose features are correlated, so that one weight can make up for another."""
    return torch.randn(count, 5, dtype=torch.float64) @ torch.randn(5, width, dtype=torch.float64)


@torch.no_grad()
def error(model, dense, batch):
    ours, theirs = (m(**batch).logits if isinstance(batch, dict) else m(batch) for m in (model, dense))
    return ((ours.double() - theirs.double()).norm() / theirs.double().norm()).item()


def assert_close_weights(model, other):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        torch.testing.assert_close(ours.to_dense(), theirs.to_dense())


def batch_for(family):
    ids = torch.randint(1, 60, (3, 12))
    if family in ("vit", "swin"):
        return {"pixel_values": torch.randn(3, 3, 16, 16, dtype=torch.float64)}
    if family == "llava":
        images = torch.randn(3, 3, 16, 16, dtype=torch.float64)
        return {"input_ids": torch.cat([torch.full((3, 16), 63), ids], 1), "pixel_values": images}
    return {"input_ids": ids} | ({"decoder_input_ids": ids.flip(1)} if family == "t5" else {})


@pytest.fixture
def plans(monkeypatch):
    """The plans that `prune` makes."""
    made, check = [], plan.check_plan
    monkeypatch.setattr(
        "sparsetensor.pruning.blockwise.entry.check_plan", lambda *args: (made.append(args[1]), check(*args))
    )
    return made


# How many weights each has in its blocks, and between them.
FAMILIES = {"llama": 14, "gemma3": 14, "gpt2": 8, "bert": 12, "vit": 12, "swin": 25, "t5": 32, "mamba": 8}
FAMILIES |= {"mixtral": 12, "gpt_oss": 12, "llama4": 18, "llava": 28, "albert": 6}


@pytest.mark.parametrize("family", FAMILIES)
def test_it_finds_the_blocks_and_beats_magnitude(family, plans):
    dense, batch = tiny(family), batch_for(family)
    model = copy.deepcopy(dense).train()
    generator = torch.get_rng_state()
    assert prune(model, 0.6, [batch], tune=1) is model
    assert torch.equal(generator, torch.get_rng_state()) and all(
        module.training for module in model.modules()
    )
    assert model.config.to_dict() == dense.config.to_dict()
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())
    weights = packed(model.eval())
    assert len(weights) == FAMILIES[family] and plans[0].can_replay == (family != "albert")
    assert [name for name in weights if re.search("embed|head|router|pooler|classifier", name)] == []
    assert all(weight.nnz == weight.numel() - round(0.6 * weight.numel()) for weight in weights.values())
    for name, parameter in dense.named_parameters():
        assert name in weights or torch.equal(parameter, model.get_parameter(name))
    plain = copy.deepcopy(dense)
    st.sparsify(plain, st.pruning.magnitude(plain, 0.6, budget="uniform", include=list(weights)))
    assert error(model, dense, batch) < 0.7 * error(plain, dense, batch)


@pytest.mark.parametrize("family", ["gemma3", "t5", "swin", "llava"])
def test_a_replay_gives_what_running_the_whole_model_gives(family, monkeypatch):
    dense, batch = tiny(family), batch_for(family)
    replayed = prune(copy.deepcopy(dense), 0.5, [batch], method="sparsegpt", tune=0)
    monkeypatch.setattr(plan, "can_replay", lambda *_: False)
    assert_close_weights(replayed, prune(dense, 0.5, [batch], method="sparsegpt", tune=0))


def test_each_layer_is_solved_on_the_pruned_layers_outputs():
    model, x = mlp(), rows()
    expected = copy.deepcopy(model).requires_grad_(False)
    for number in (0, 2):
        inputs, weight = expected[:number](x), expected[number].weight
        weight.copy_(by_sparsegpt(LayerProblem(weight, inputs.T @ inputs), weight.numel() // 2).weight)
    prune(model, 0.5, [x], method="sparsegpt", tune=0)
    assert set(packed(model)) == {"0.weight", "2.weight"}
    assert_close_weights(model, expected)


def test_each_step_toward_the_defaults_helps():
    dense, x = mlp((16, 32, 32, 32, 4)), rows(512)
    steps = [("magnitude", 0), ("magnitude", 4), ("sparsegpt", 0), ("admm", 0), ("admm", 4)]
    models = [prune(copy.deepcopy(dense), 0.7, [x], method=method, tune=tune) for method, tune in steps]
    magnitude, tuned, sparsegpt, admm, best = (error(model, dense, x) for model in models)
    assert tuned < 0.7 * magnitude and best < admm < 0.7 * sparsegpt and sparsegpt < 0.8 * magnitude


@pytest.mark.parametrize("sparsity", [0.5, "2:4"])
def test_without_repair_it_gives_the_one_shot_masks(sparsity):
    dense, x = nn.Sequential(nn.Linear(16, 12)).double(), rows()
    masks = {
        "magnitude": st.pruning.magnitude(dense, sparsity),
        "wanda": st.pruning.wanda(dense, sparsity, [x], budget="row", power=1),
    }
    for method, mask in masks.items():
        ours = prune(copy.deepcopy(dense), sparsity, [x], method=method, tune=0)
        assert_same_state(ours, st.sparsify(copy.deepcopy(dense), mask))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("family", "input_dims"), [("gpt2", (0, 0)), ("mixtral", (1, 2)), ("gpt_oss", (1, 1))]
)
def test_two_of_four_in_each_dtype(family, input_dims, dtype):
    dense, batch = tiny(family, num_hidden_layers=1).to(dtype), batch_for(family)
    if family != "gpt2":
        dense.set_experts_implementation("grouped_mm")
    model = prune(copy.deepcopy(dense), "2:4", [batch], tune=1)
    for weight in packed(model).values():
        groups = weight.mask().movedim(input_dims[weight.dim() - 2], -1).unflatten(-1, (-1, 4))
        assert weight.dtype == dtype and (groups.sum(-1) == 2).all()
    plain = copy.deepcopy(dense)
    st.sparsify(plain, st.pruning.n_of_m(plain, include=list(packed(model))))
    assert error(model, dense, batch) < 0.7 * error(plain, dense, batch)


def test_batches_of_every_form_give_one_result_and_padding_does_not_count():
    dense, texts = tiny("llama", num_hidden_layers=1), sorted(sentences(), key=len)
    together = padded(texts, "left")
    loader = torch.utils.data.DataLoader(list(zip(*together.values())), batch_size=4)
    first, *others = (
        prune(copy.deepcopy(dense), 0.5, batches, tune=1)
        for batches in (
            (text[None] for text in texts),
            [together],
            [padded(texts) | {"use_cache": False}],
            loader,
        )
    )
    for other in others:
        assert_close_weights(first, other)


class Residual(nn.Module):
    """Adds outside its blocks, so that a block's input depends on all the earlier ones."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.ModuleList([mlp((16, 8, 16)), mlp((16, 8, 16))]) for _ in range(2))

    def forward(self, x):
        for first, second in self.blocks:
            x = x + first(x)
            x = x + second(x)
        return x


class Graph(nn.Module):
    """Has no container, and takes no part of a batch."""

    def __init__(self):
        super().__init__()
        self.head, self.second, self.first = nn.Linear(16, 3), nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.head(self.second(torch.eye(64, dtype=x.dtype) @ self.first(x)))


def convolutions():
    relu = nn.ReLU(inplace=True)
    layers = [nn.Unflatten(1, (4, 2, 2)), nn.Conv2d(4, 8, 3, padding=1, groups=2), nn.BatchNorm2d(8), relu]
    return nn.Sequential(
        *layers, nn.Conv2d(8, 8, 1, groups=8), nn.Conv2d(8, 8, 2), relu, nn.Flatten(), nn.Linear(8, 2)
    )


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(
        nn.Unflatten(1, (4, 4)), nn.Linear(4, 8), nn.TransformerEncoder(layer, 2), nn.Linear(8, 2)
    )


def normed():
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)), nn.Linear(16, 2))


@pytest.mark.parametrize(
    ("build", "count", "replays"),
    [(Residual, 8, False), (Graph, 2, True), (convolutions, 2, True), (encoder, 8, True), (normed, 1, True)],
)
def test_other_shapes_of_model(build, count, replays, plans):
    dense, x = build().double().eval(), rows()
    model = prune(copy.deepcopy(dense), 0.5, [x])
    assert len(packed(model)) == count and plans[0].can_replay == replays
    assert not any("head" in name or "original0" in name for name in packed(model))
    plain = copy.deepcopy(dense)
    st.sparsify(plain, st.pruning.magnitude(plain, 0.5, budget="uniform", include=list(packed(model))))
    assert error(model, dense, x) < 0.8 * error(plain, dense, x)


def test_include_and_exclude():
    dense, batch = tiny("llama", tie_word_embeddings=False), batch_for("llama")
    model = prune(
        copy.deepcopy(dense), 0.5, [batch], tune=0, include=["embed_tokens", "layers.1.mlp", "lm_head"]
    )
    assert [name.split(".")[-2] for name in packed(model)] == [
        "embed_tokens", "gate_proj", "up_proj", "down_proj", "lm_head"
    ]  # fmt: skip
    assert len(packed(prune(dense, 0.5, [batch], tune=0, exclude=["re:.*self_attn", "lm_head"]))) == 6
    assert set(packed(prune(mlp(), 0.5, [rows()], tune=0, exclude="4"))) == {"0.weight", "2.weight"}


class Recurrent(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first, self.rnn, self.head = first, nn.GRU(16, 16), nn.Linear(16, 2)

    def forward(self, x):
        return self.head(self.rnn(self.first(x))[0])


def test_an_rnn_is_not_passed_over_in_silence():
    x = rows()
    with pytest.raises(ValueError, match=r"nothing to prune.*include, such as 'rnn\.weight_ih_l0'"):
        prune(Recurrent(nn.Identity()).double(), 0.5, [x])
    with pytest.warns(
        st.SparsityWarning, match=r"most of the model's matrices stay dense.*'rnn\.weight_ih_l0'"
    ):
        assert set(packed(prune(Recurrent(nn.Linear(16, 16)).double(), 0.5, [x]))) == {"first.weight"}
    dense = Recurrent(nn.Identity()).double()
    untuned, tuned = (prune(copy.deepcopy(dense), 0.5, [x], include="rnn", tune=tune) for tune in (0, 4))
    assert len(packed(tuned)) == 2 and error(tuned, dense, x) < error(untuned, dense, x)


def test_slips_in_a_language_models_batches_are_explained():
    model, ids = tiny("bert"), torch.randint(2, 60, (4, 8))
    for labels in (ids, ids[:, 0] % 2):
        with pytest.raises(TypeError, match=r"part 2 of a batch would be the model's attention_mask.*labels"):
            prune(model, 0.5, [(ids, labels)])
    with pytest.raises(TypeError, match="wrap it in a DataLoader"):
        prune(model, 0.5, torch.utils.data.TensorDataset(ids))
    with pytest.raises(
        ValueError, match=r"shapes \{'input_ids': \[8\]\}\. Dimension 0 should count examples"
    ):
        prune(model, 0.5, list(ids))


def test_owl_prunes_a_block_with_outliers_less():
    model, batch = tiny("llama"), batch_for("llama")
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight[:, :4] *= 100
    prune(model, 0.5, [batch], budget="owl", tune=0)
    first, second = (
        sum(w.nnz for w in packed(layer).values()) / sum(w.numel() for w in packed(layer).values())
        for layer in model.model.layers
    )
    assert (first, second) == pytest.approx((0.42, 0.58), abs=1e-3)


def test_what_no_batch_reaches_is_named():
    model = tiny("llava")
    with pytest.warns(st.SparsityWarning, match=r"no batch reaches 'model\.vision_tower.*left as they were"):
        prune(model, 0.5, [batch_for("llama")], tune=0)
    assert len(packed(model)) == 14
    with pytest.warns(st.SparsityWarning, match=r"gate_up_proj\[\d\]'.*pruned by magnitude"):
        prune(tiny("mixtral"), 0.5, [torch.tensor([[1]])], tune=1)


def test_text_and_images_in_one_calibration():
    assert len(packed(prune(tiny("llava"), 0.5, [batch_for("llama"), batch_for("llava")], tune=1))) == 28


def test_pruning_again_revives_nothing_and_the_model_trains():
    model, x = mlp(), rows()
    before = prune(model, 0.5, [x])[0].weight.mask()
    assert not (prune(model, 0.75, [x])[0].weight.mask() & ~before).any()
    with pytest.warns(st.SparsityWarning, match="stay pruned"):
        assert prune(model, 0.5, [x])[0].weight.nnz == 96
    model(x).sum().backward()
    assert model[0].weight.grad.nnz == 96


@pytest.mark.parametrize("moment", ["tuning", "swapping"])
def test_ctrl_c_leaves_each_block_finished_or_untouched(moment, monkeypatch):
    dense, batch = tiny("llama", num_hidden_layers=3), batch_for("llama")
    finished, model = prune(copy.deepcopy(dense), 0.5, [batch], tune=1), copy.deepcopy(dense)
    owner, name, calls = (walk, "tune_block", 3) if moment == "tuning" else (convert, "make_packed", 10)
    function, countdown = getattr(owner, name), iter(range(calls - 1, -99, -1))

    def interrupted(*args):
        function(*args)
        if not next(countdown):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(owner, name, interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            prune(model, 0.5, [batch], tune=1)
    finally:
        signal.signal(signal.SIGINT, handler)
    finished.model.layers[2] = dense.model.layers[2]
    assert_same_state(model, finished)
    assert error(model, finished, batch) == 0


def test_only_one_blocks_copies_and_activations_are_alive(monkeypatch):
    alive, most, store = weakref.WeakSet(), [], replay.Replay.store_outputs

    class CountedCopy(walk.WorkingCopy):
        def __init__(self, *args):
            super().__init__(*args)
            alive.add(self)

    def counting(self, block, calls, outputs):
        store(self, block, calls, outputs)
        most.append((len(alive), max(map(len, self._outputs))))

    monkeypatch.setattr(walk, "WorkingCopy", CountedCopy)
    monkeypatch.setattr(replay.Replay, "store_outputs", counting)
    prune(tiny("llama", num_hidden_layers=4), 0.5, [batch_for("llama")], tune=1, device="cpu")
    assert max(most) == (1, 1)


def test_the_bar_shows_the_block_and_the_time_left(monkeypatch):
    monkeypatch.setattr("sys.stderr", shown := io.StringIO())
    st.prune(mlp(), 0.5, [rows()], tune=0)
    assert "pruning 2:" in shown.getvalue() and "00:00 left" in shown.getvalue()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sparsity": 50}, "fraction from 0 to 1"),
        ({"sparsity": "2:16"}, "'2.weight' has 24 inputs, which is not a multiple of 16"),
        ({"sparsity": "2:4", "budget": "owl"}, "does not allow"),
        ({"method": "obs"}, "method must be one of 'admm', 'sparsegpt'"),
        ({"tune": True}, "a number of epochs"),
        ({"budget": "global"}, "budget must be one of"),
        ({"device": "meta"}, "device 'meta' cannot be used"),
        ({"batches": []}, "batches is empty"),
        ({"batches": torch.ones(4, 16)}, r"pass \[batch\]"),
        ({"batches": ["some text"]}, "Tokenize"),
        ({"batches": [(torch.ones(4, 16), torch.ones(4))]}, "If one is the labels"),
        ({"batches": [torch.full((4, 16), torch.nan).double()]}, "inputs of '0.weight' hold NaN"),
        ({"exclude": ["0", "2"]}, "nothing to prune"),
    ],
)
def test_wrong_arguments_change_nothing(change, message):
    model = mlp()
    before = copy.deepcopy(model)
    with pytest.raises((ValueError, TypeError), match=message):
        prune(model, **{"sparsity": 0.5, "batches": [rows()]} | change)
    assert_same_state(model, before)


def test_a_later_block_that_cannot_be_packed_is_refused_first():
    model = mlp()
    view = model[2].weight[0]
    with pytest.raises(RuntimeError, match=r"'2\.weight' is still held"):
        prune(model, 0.5, [rows()])
    del view
    model[2].weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"'2\.weight' holds NaN or infinity"):
        prune(model, 0.5, [rows()])
    assert not packed(model)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, x: prune(model, 0.5, [x]),
        lambda model, x: st.sparsify(model, st.pruning.magnitude(model, 0.5)),
    ],
)
def test_it_works_inside_autocast(change):
    dense, x = nn.Sequential(mlp((16, 24, 16)), nn.Linear(16, 2)).float(), rows().float()
    model = copy.deepcopy(dense)
    with torch.autocast("cpu", torch.bfloat16):
        model(x).sum().backward()  # Autocast now caches a cast of each weight.
        change(model, x)
    expected = change(copy.deepcopy(dense), x)
    assert packed(model).keys() == packed(expected).keys()
    assert error(model, expected, x) < 0.1 * error(expected, dense, x)


class TakesFeatures(nn.Module):
    """Takes one mapping, as the models of sentence-transformers do."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, features):
        return self.inner(**features)


def test_a_tokenizers_batch_inside_a_tuple():
    dense, batch = tiny("bert"), batch_for("bert")
    encoded = pytest.importorskip("transformers").BatchEncoding(batch)
    model = prune(TakesFeatures(copy.deepcopy(dense)), 0.5, [(encoded,)], tune=1)
    assert_close_weights(model, prune(dense, 0.5, [batch], tune=1))


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return itertools.repeat(rows(1)[0])


@pytest.mark.parametrize("function", [prune, st.pruning.wanda])
def test_an_endless_stream_is_refused(function):
    model = mlp((16, 4))
    with pytest.raises(ValueError, match=r"no length, and goes on past 4,096 batches.*islice"):
        function(model, 0.5, torch.utils.data.DataLoader(Endless()))
    with pytest.raises(ValueError, match="no length"):
        function(model, 0.5, iter([rows(1).expand(10**8, 16)]))
    assert not packed(model)
