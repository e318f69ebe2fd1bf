"""A small packed model and its dense twin, each with an optimizer, under any order of what users do.

Each rule says beforehand whether its call warns or is refused. A refused call is not made on the twin, so
the comparison that follows every rule also shows that it changed nothing.
"""

import copy
import pickle
import sys
import tempfile
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as s
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import sparsetensor as st
from tests.reference import DEVICE, assert_packed_like, through_a_file

LAYERS = ("embed", "conv", "linear")
OPTIMIZERS = {
    "momentum": partial(torch.optim.SGD, lr=0.05, momentum=0.5, weight_decay=0.01),
    "adamw": partial(torch.optim.AdamW, lr=0.02, eps=0.01),
    "foreach": partial(torch.optim.AdamW, lr=0.02, eps=0.01, foreach=True),
}
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-10}

layers = s.sampled_from(LAYERS)
untied_layers = s.sampled_from(LAYERS[1:])
# For each layer, the density of a new mask, or None for no mask.
densities = s.tuples(*[s.sampled_from([0.5, 0.0, 1.0, None])] * len(LAYERS))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.linear = nn.Embedding(7, 4), nn.Conv2d(4, 3, 2), nn.Linear(6, 4)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        features = self.conv(self.embed(tokens).permute(0, 3, 1, 2)).tanh()
        return self.head(self.linear(features.flatten(1)).tanh())


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2

    def right_inverse(self, weight):
        return weight * 2


class Shifted(nn.Module):
    """Its result has nonzeros at pruned positions."""

    def forward(self, weight):
        return weight + 0.125


PARAMETRIZATIONS = {
    "halved": lambda layer: parametrize.register_parametrization(layer, "weight", Halved()),
    "shifted": lambda layer: parametrize.register_parametrization(layer, "weight", Shifted()),
    "weight_norm": parametrizations.weight_norm,
    "old weight_norm": nn.utils.weight_norm,
}
# The parameter that has the weight's mask.
WEIGHT_NAMES = {
    None: "weight",
    "halved": "parametrizations.weight.original",
    "shifted": "parametrizations.weight.original",
    "weight_norm": "parametrizations.weight.original1",
    "old weight_norm": "weight_v",
}
COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch.save": partial(through_a_file, weights_only=False),
}
WRITES = {
    "assign": lambda weight, new: setattr(weight, "data", new.clone()),
    "copy": lambda weight, new: weight.data.copy_(new),
    "initialise": lambda weight, new: nn.init.uniform_(weight, 0.2, 0.6),
}


class Run:
    """A model with its optimizer."""

    def __init__(self, model, optimizer_name):
        self.model, self.optimizer_name = model, optimizer_name
        self.optimizer = OPTIMIZERS[optimizer_name](model.parameters())

    def renew_optimizer(self):
        """Make an optimizer for the model's present parameters. Those that have stayed keep their state."""
        old, self.optimizer = self.optimizer.state, OPTIMIZERS[self.optimizer_name](self.model.parameters())
        self.optimizer.state.update({p: old[p] for p in self.model.parameters() if p in old})

    def state_of(self, parameter):
        """Return the optimizer's tensors that have an entry for each of the parameter's."""
        return {key: value for key, value in self.optimizer.state.get(parameter, {}).items() if value.dim()}


def remove_weight_norms_load_hook(module):
    """PyTorch leaves it behind, also on a dense module. It cannot be pickled, and renames `weight_v`."""
    for key, hook in list(module._load_state_dict_pre_hooks.items()):
        if hook.hook.__name__ == "_weight_norm_compat_hook":
            del module._load_state_dict_pre_hooks[key]


def noise(like):
    """Return values that are never near zero, so that no row's norm is."""
    values = (torch.rand(like.shape) * 0.4 + 0.2) * (torch.randint(2, like.shape) * 2 - 1)
    return values.to(like.device, like.dtype)


def assert_near(ours, theirs, what):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), what
    error = (ours.detach().to_dense() - theirs.detach()).abs().max().item()
    assert error <= TOLERANCES[theirs.dtype] * max(1, theirs.detach().abs().max().item()), what


@contextmanager
def warning_of(*expected):
    """Assert that the library warns of exactly those things whose words are given. False stands for none."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    messages = [str(warning.message) for warning in caught if warning.category is st.SparsityWarning]
    # These two are advice, and depend on counts of bytes and of zeros.
    messages = [text for text in messages if "costs more than" not in text and "is sparser than" not in text]
    expected = list(filter(None, expected))
    assert all(any(words in text for text in messages) for words in expected), (expected, messages)
    assert all(any(words in text for words in expected) for text in messages), messages


class Twins(RuleBasedStateMachine):
    @initialize(
        seed=s.integers(0, 2**16),
        optimizer=s.sampled_from(sorted(OPTIMIZERS)),
        densities=densities,
        route=s.sampled_from(["sparse", "dense"]),
    )
    def build(self, seed, optimizer, densities, route):
        torch.manual_seed(seed)
        model = Model().to(DEVICE)
        for parameter in model.parameters():
            parameter.data = noise(parameter)
        self.ours, self.theirs = Run(copy.deepcopy(model), optimizer), Run(model, optimizer)
        self.route = route
        self.masks, self.parametrized = {}, {}
        # The layers whose optimizer state was not told of a change of mask, and so may have any form.
        self.untold = set()
        self.sparsify(densities, with_optimizer=False)
        self.train(batches=1, zero=None)

    @property
    def runs(self):
        return self.ours, self.theirs

    def name(self, layer):
        return f"{layer}.{WEIGHT_NAMES[self.parametrized.get(layer)]}"

    def weight(self, run, layer):
        return run.model.get_parameter(self.name(layer))

    def draw_masks(self, densities):
        """Every row keeps an entry, since `weight_norm` divides by its norm. Memory formats move that one."""
        masks = {}
        for layer, density in zip(LAYERS, densities):
            if density is not None:
                keep = torch.rand(self.weight(self.theirs, layer).shape) < density
                keep.flatten(1)[:, 1] = True
                masks[layer] = keep.to(DEVICE)
        return masks

    def drops_nonzeros(self, layer, values):
        return layer in self.masks and bool(values[~self.masks[layer]].any())

    def note_new_masks(self, masks, *, told):
        for layer, keep in masks.items():
            state = self.theirs.state_of(self.weight(self.theirs, layer))
            if told:
                self.untold.discard(layer)
                for tensor in state.values():
                    tensor.mul_(keep)
            elif state and not (layer in self.masks and torch.equal(keep, self.masks[layer])):
                self.untold.add(layer)
        self.masks |= masks
        self.mask_the_twin()

    def mask_the_twin(self):
        for layer, keep in self.masks.items():
            weight = self.weight(self.theirs, layer)
            for tensor in (weight, weight.grad):
                if tensor is not None:
                    tensor.detach().masked_fill_(~keep, 0)

    def on_both(self, action, *expected_warnings):
        """Apply the action to each run, with the same random numbers."""
        with torch.random.fork_rng(), warning_of(*expected_warnings), st.route(self.route):
            action(self.ours)
        with warnings.catch_warnings(action="ignore"):
            action(self.theirs)
        self.mask_the_twin()

    def renew_optimizers(self):
        for run in self.runs:
            run.renew_optimizer()
        self.untold = {layer for layer in self.untold if self.ours.state_of(self.weight(self.ours, layer))}

    # Training.

    @rule()
    def backward(self):
        def backward(run):
            output = run.model(torch.randint(7, (2, 2, 3)).to(DEVICE))
            if output.requires_grad:
                (output - 0.5).square().mean().backward()

        self.on_both(backward)
        for layer in self.masks:
            if (weight := self.weight(self.ours, layer)).requires_grad:
                assert_packed_like(weight.grad, weight)

    @rule(batches=s.sampled_from([1, 2, 0]), zero=s.sampled_from([True, False, None]))
    def train(self, batches, zero):
        for _ in range(batches):
            self.backward()
        self.on_both(lambda run: nn.utils.clip_grad_norm_(run.model.parameters(), 1.0))
        self.on_both(lambda run: run.optimizer.step())
        for layer in self.masks.keys() - self.untold:
            weight = self.weight(self.ours, layer)
            for state in self.ours.state_of(weight).values():
                assert_packed_like(state, weight)
        if zero is not None:
            self.on_both(lambda run: run.optimizer.zero_grad(set_to_none=zero))

    @rule(layer=s.sampled_from(["", *LAYERS]), trainable=s.booleans())
    def freeze_or_thaw(self, layer, trainable):
        self.on_both(lambda run: run.model.get_submodule(layer).requires_grad_(trainable))

    @rule(layer=layers)
    def add_a_hook_and_an_attribute(self, layer):
        def add(run):
            weight = self.weight(run, layer)
            weight.marked = True
            if weight.requires_grad:
                weight.register_hook(lambda grad: grad / 2)

        self.on_both(add)

    # Conversions and copies.

    @rule(
        dtype=s.sampled_from(list(TOLERANCES)),
        by_way_of=s.sampled_from([None, torch.bfloat16, torch.float16]),
    )
    def cast(self, dtype, by_way_of):
        def cast(run):
            run.model.to(by_way_of or dtype).to(dtype)
            for parameter, state in run.optimizer.state.items():
                state.update({key: value.to(dtype) for key, value in run.state_of(parameter).items()})

        self.on_both(cast)

    @rule()
    def change_memory_format(self):
        is_contiguous = self.weight(self.theirs, "conv").is_contiguous()
        memory_format = torch.channels_last if is_contiguous else torch.contiguous_format
        self.on_both(lambda run: run.model.to(memory_format=memory_format))

    @rule()
    def share_memory(self):
        self.on_both(lambda run: run.model.share_memory())

    @rule(how=s.sampled_from(sorted(COPIES)))
    def go_on_with_a_copy(self, how):
        if set(self.parametrized.values()) - {"old weight_norm"}:
            how = "deepcopy"  # PyTorch pickles no parametrized module.

        def replace(run):
            run.model, run.optimizer = COPIES[how]((run.model, run.optimizer))

        self.on_both(replace)

    # Masks.

    @rule(densities=densities, with_optimizer=s.booleans())
    def sparsify(self, densities, with_optimizer):
        masks = self.draw_masks(densities)
        with warning_of(not masks and not self.masks and "nothing was packed"):
            named = {self.name(layer): keep for layer, keep in masks.items()}
            st.sparsify(self.ours.model, named, optimizer=self.ours.optimizer if with_optimizer else None)
        self.note_new_masks(masks, told=with_optimizer)

    @rule(layer=layers)
    def sparsify_with_one_wrong_mask(self, layer):
        masks = self.draw_masks([0.5] * len(LAYERS))
        masks[layer] = masks[layer][1:]
        with pytest.raises(st.MaskError, match="shape"):
            st.sparsify(self.ours.model, {self.name(layer): keep for layer, keep in masks.items()})

    @rule(with_optimizer=s.booleans(), again=s.booleans())
    def densify(self, with_optimizer, again):
        masks, self.masks, optimizer = self.masks, {}, self.ours.optimizer if with_optimizer else None
        with warning_of():
            st.densify(self.ours.model, optimizer)
        self.untold = self.untold - masks.keys() if with_optimizer else self.untold | masks.keys()
        if again and masks:
            self.the_two_agree()
            with warning_of():
                named = {self.name(layer): keep for layer, keep in masks.items()}
                st.sparsify(self.ours.model, named, optimizer=optimizer)
            self.note_new_masks(masks, told=with_optimizer)

    # Loading.

    def other_models(self, masks):
        """Return a model with other values under these masks, packed and dense."""
        dense = copy.deepcopy(self.theirs.model)
        for parameter in dense.parameters():
            parameter.data = noise(parameter)
        named = {self.name(layer): keep for layer, keep in masks.items()}
        for name, keep in named.items():
            dense.get_parameter(name).detach().mul_(keep)
        with warnings.catch_warnings(action="ignore"):
            return st.sparsify(copy.deepcopy(dense), named), dense

    def is_lossy_to_load(self, dense, packed_layers):
        return any(
            self.drops_nonzeros(layer, dense.get_parameter(self.name(layer)))
            for layer in LAYERS
            if layer not in packed_layers
        )

    @rule(densities=s.none() | densities, packed=s.booleans(), assign=s.booleans(), stored=s.booleans())
    def load_state_dict(self, densities, packed, assign, stored):
        masks = self.masks if densities is None else self.draw_masks(densities)
        source, dense = self.other_models(masks)
        masks = masks if packed else {}
        state = (source if packed else copy.deepcopy(dense)).state_dict()
        with warning_of(not assign and self.is_lossy_to_load(dense, masks) and "dropped"):
            self.ours.model.load_state_dict(through_a_file(state) if stored else state, assign=assign)
        self.theirs.model.load_state_dict(dense.state_dict(), assign=assign)
        if assign:
            for run in self.runs:
                run.model.head.weight = run.model.embed.weight
            self.masks = dict(masks)
            self.renew_optimizers()
        else:
            self.note_new_masks({layer: masks[layer] for layer in masks if layer in self.masks}, told=False)

    @rule(densities=s.none() | densities)
    def load_a_packed_file(self, densities):
        masks = self.masks if densities is None else self.draw_masks(densities)
        source, dense = self.other_models(masks)
        with warning_of(self.is_lossy_to_load(dense, masks) and "dropped"):
            self.through_a_packed_file(source, self.ours.model)
        self.theirs.model.load_state_dict(dense.state_dict())
        self.note_new_masks(masks, told=False)

    @rule(on_meta=s.booleans())
    def go_on_from_a_packed_file(self, on_meta):
        def build(run):
            with torch.device("meta" if on_meta else DEVICE), torch.random.fork_rng():
                model = Model().to(run.model.head.weight.dtype)
                for layer, kind in self.parametrized.items():
                    PARAMETRIZATIONS[kind](model.get_submodule(layer))
            run.model = self.through_a_packed_file(run.model, model)

        self.on_both(build)
        self.renew_optimizers()

    @staticmethod
    def through_a_packed_file(source, target):
        with tempfile.TemporaryDirectory() as folder:
            st.save(source, Path(folder) / "model.safetensors")
            return st.load(target, Path(folder) / "model.safetensors", device=DEVICE)

    @precondition(lambda self: self.masks and not self.untold)
    @rule(optimizer_first=s.booleans())
    def resume_under_other_masks(self, optimizer_first):
        """Loading undoes the new masks, so the twin only loses the gradients."""
        self.on_both(lambda run: run.optimizer.zero_grad())
        parts = [self.ours.model, self.ours.optimizer][:: -1 if optimizer_first else 1]
        states = through_a_file([part.state_dict() for part in parts])
        masks = self.draw_masks([0.5 if layer in self.masks else None for layer in LAYERS])
        with warning_of():
            named = {self.name(layer): keep for layer, keep in masks.items()}
            st.sparsify(self.ours.model, named, optimizer=self.ours.optimizer)
            for part, state in zip(parts, states):
                part.load_state_dict(state)

    # Writes.

    @rule(layer=layers, how=s.sampled_from(sorted(WRITES)), masked=s.booleans())
    def write(self, layer, how, masked):
        weight = self.weight(self.theirs, layer)
        new = noise(weight) * (self.masks.get(layer, 1) if masked and how != "initialise" else 1)

        def write(run):
            WRITES[how](self.weight(run, layer), new)

        lossy = self.drops_nonzeros(layer, new)
        if lossy and not weight.requires_grad:
            with pytest.raises(RuntimeError, match="frozen"):
                write(self.ours)
        else:
            self.on_both(write, lossy and "dropped")

    @rule(scale=s.sampled_from([1.0, 0.9]))
    def vector_to_parameters(self, scale):
        def through_a_vector(run):
            vector = torch.cat([p.detach().reshape(-1) for p in run.model.parameters()])
            nn.utils.vector_to_parameters(vector * scale, run.model.parameters())

        self.on_both(through_a_vector, self.masks and "took a copy")
        for run in self.runs:  # Otherwise, sharing one dense parameter's memory would share the others'.
            for parameter in run.model.parameters():
                parameter.data = parameter.data.clone()

    # Parametrizations.

    @rule(layer=untied_layers, kind=s.sampled_from(sorted(PARAMETRIZATIONS)), keep_result=s.booleans())
    def add_or_remove_a_parametrization(self, layer, kind, keep_result):
        present = self.parametrized.get(layer)

        def change(run):
            module = run.model.get_submodule(layer)
            if present is None:
                PARAMETRIZATIONS[kind](module)
            elif present == "old weight_norm":
                nn.utils.remove_weight_norm(module)
            else:
                parametrize.remove_parametrizations(module, "weight", keep_result or present == "weight_norm")
                remove_weight_norms_load_hook(module)

        if present == "weight_norm":  # PyTorch would leave a frozen layer a buffer for a weight.
            self.freeze_or_thaw(layer, trainable=True)
        weight = self.weight(self.theirs, layer)
        if present == "shifted" and keep_result and self.drops_nonzeros(layer, weight + 0.125):
            with pytest.raises(ValueError, match="densify"):
                change(self.ours)
            return
        self.parametrized[layer] = None if present else kind
        self.on_both(change)
        self.parametrized = {layer: kind for layer, kind in self.parametrized.items() if kind}
        self.renew_optimizers()

    @precondition(lambda self: "linear" in self.masks and not self.masks["linear"].diag().all())
    @precondition(lambda self: "linear" not in self.parametrized)
    @rule()
    def make_a_packed_weight_orthogonal(self):
        with pytest.raises(st.MaskError, match="densify"):
            parametrizations.orthogonal(self.ours.model.linear)

    def teardown(self):
        """End a sequence that has passed with a step, since much damage shows only in training."""
        if sys.exception() is None and hasattr(self, "ours"):
            self.freeze_or_thaw("", trainable=True)
            self.train(batches=1, zero=None)
            self.the_two_agree()

    @invariant()
    def the_two_agree(self):
        tokens = torch.randint(7, (2, 2, 3)).to(DEVICE)
        with torch.no_grad(), st.route(self.route):
            assert_near(self.ours.model(tokens), self.theirs.model(tokens), "output")
        ours, theirs = (dict(run.model.named_parameters()) for run in self.runs)
        assert list(ours) == list(theirs)
        layer_of = {self.name(layer): layer for layer in LAYERS}
        for name in ours:
            self.assert_alike(name, ours[name], theirs[name], layer_of.get(name))

    def assert_alike(self, name, ours, theirs, layer):
        assert isinstance(ours, nn.Parameter) and ours.is_leaf, name
        assert ours.requires_grad == theirs.requires_grad and ours.stride() == theirs.stride(), name
        assert hasattr(ours, "marked") == hasattr(theirs, "marked"), name
        assert ours.is_shared() == theirs.is_shared(), name
        assert (ours.grad is None) == (theirs.grad is None), name
        tensors = {"weight": (ours, theirs)} | (
            {} if ours.grad is None else {"grad": (ours.grad, theirs.grad)}
        )
        states = self.ours.state_of(ours), self.theirs.state_of(theirs)
        assert states[0].keys() == states[1].keys(), name
        for key, (actual, expected) in (
            tensors | {k: (v, states[1][k]) for k, v in states[0].items()}
        ).items():
            assert_near(actual, expected, (name, key))
            # Rounding errors must not add up, or the tolerance would have to hide real ones.
            expected.detach().copy_(actual.detach().to_dense())
            if key not in tensors and layer in self.untold:
                continue
            if layer not in self.masks:
                assert not isinstance(actual, st.SparseTensor), (name, key)
                continue
            assert isinstance(actual, st.SparseTensor), (name, key)
            assert torch.equal(actual.mask(), self.masks[layer]) and not actual.background(), (name, key)


TestTwins = Twins.TestCase
TestTwins.settings = settings(max_examples=settings.default.max_examples // 2, stateful_step_count=25)
