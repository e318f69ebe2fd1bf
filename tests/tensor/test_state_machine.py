"""A trained parameter, its aliases and its copies, each beside a dense twin, under any order of events."""

import copy
import warnings

import torch
from hypothesis import settings
from hypothesis import strategies as s
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import sparsetensor as st
from tests.reference import DEVICE, DTYPES, assert_equal, assert_packed_like, through_a_file
from tests.tensor.rules.test_op_chains import COPIES, VIEWS, WRITES, apply, densities, ramp, seeds

picks = s.integers(0, 20)


def exact_sgd(module, foreach):
    """Powers of two, so that no kernel's choice of fused multiply-adds can change a bit."""
    return torch.optim.SGD(module.parameters(), lr=0.25, momentum=0.5, foreach=foreach)


class Twins(RuleBasedStateMachine):
    @initialize(
        shape=s.sampled_from([(3, 3), (2, 5), (2, 3, 2, 2)]),
        density=densities,
        seed=seeds,
        foreach=s.booleans(),
    )
    def build(self, shape, density, seed, foreach):
        torch.manual_seed(seed)
        self.keep, self.foreach = (torch.rand(shape) < density).to(DEVICE), foreach
        self.theirs = torch.nn.ParameterDict({"w": torch.randn(shape).to(DEVICE).masked_fill(~self.keep, 0)})
        self.ours = st.sparsify(copy.deepcopy(self.theirs), {"w": self.keep})
        self.optimizers = [exact_sgd(module, foreach) for module in (self.ours, self.theirs)]
        self.alive = []
        # Dense memory that belongs, or once belonged, to the parameter or its gradient, with its mask.
        self.masked = [(self.theirs["w"].detach(), self.keep)]

    def pick(self, index):
        ours, theirs = self.ours["w"], self.theirs["w"]
        pairs = [(ours.detach(), theirs.detach()), *self.alive]
        pairs += [] if theirs.grad is None else [(ours.grad, theirs.grad)]
        return pairs[-1 - index % len(pairs)]

    def mask_the_twins(self):
        grads = [] if self.theirs["w"].grad is None else [(self.theirs["w"].grad, self.keep)]
        for tensor, keep in self.masked + grads:
            tensor.masked_fill_(~keep, 0)

    def forget_gradient_aliases(self):
        """Whether a gradient is updated in place or replaced is PyTorch's choice."""
        grad = self.theirs["w"].grad
        self.alive = [p for p in self.alive if grad is None or not torch._C._is_alias_of(p[1], grad)]

    @rule(name=s.sampled_from(sorted(VIEWS) + sorted(COPIES)), index=picks)
    def view_or_copy(self, name, index):
        if (results := apply((VIEWS | COPIES)[name], *self.pick(index))) and results[1].numel() < 200:
            self.alive = [*self.alive[-5:], results]

    @rule(name=s.sampled_from(sorted(WRITES)), index=picks)
    def write(self, name, index):
        with warnings.catch_warnings(action="ignore", category=st.SparsityWarning):
            apply(WRITES[name], *self.pick(index))
        self.mask_the_twins()

    @rule(target_index=picks, source_index=picks, add=s.booleans())
    def write_one_into_another(self, target_index, source_index, add):
        (ours, theirs), sources = self.pick(target_index), self.pick(source_index)
        if sources[1].shape == theirs.shape and sources[1].isfinite().all():
            with warnings.catch_warnings(action="ignore", category=st.SparsityWarning):
                for target, source in zip((ours, theirs), sources):
                    source = source.to(target.dtype, copy=True)
                    target.add_(source) if add else target.copy_(source)
            self.mask_the_twins()

    @rule(dtype=s.sampled_from(DTYPES), channels_last=s.booleans())
    def cast(self, dtype, channels_last):
        self.forget_gradient_aliases()
        for module, optimizer in zip((self.ours, self.theirs), self.optimizers):
            module.to(dtype, memory_format=torch.channels_last if channels_last else torch.contiguous_format)
            optimizer.load_state_dict(optimizer.state_dict())  # Casts the momentum.
        self.masked.append((self.theirs["w"].detach(), self.keep))

    @rule(transposed=s.booleans())
    def backward(self, transposed):
        self.forget_gradient_aliases()
        for weight in (self.ours["w"], self.theirs["w"]):
            view = weight.mT if transposed else weight
            ((view + 1).relu() * ramp(view)).sum().backward()
        self.mask_the_twins()

    @precondition(lambda self: self.theirs["w"].grad is not None)
    @rule(zero=s.sampled_from([None, True, False]))
    def step(self, zero):
        self.forget_gradient_aliases()
        for optimizer in self.optimizers:
            optimizer.step()
            if zero is not None:
                optimizer.zero_grad(set_to_none=zero)
        assert_packed_like(self.optimizers[0].state[self.ours["w"]]["momentum_buffer"], self.ours["w"])

    @rule(density=densities)
    def change_the_mask(self, density):
        weight = self.theirs["w"].detach()
        keep = (torch.rand(weight.shape) < density).to(DEVICE)
        if keep.any() and weight.any() and not weight[keep].any():
            return  # It would be taken for an inverted mask.
        self.forget_gradient_aliases()
        st.sparsify(self.ours, {"w": keep}, optimizer=self.optimizers[0])
        self.masked = [(t, keep if torch._C._is_alias_of(t, weight) else old) for t, old in self.masked]
        self.keep = keep
        self.mask_the_twins()
        for momentum in self.optimizers[1].state[self.theirs["w"]].values():
            momentum.masked_fill_(~keep, 0)

    @rule(stored=s.booleans())
    def go_on_with_a_copy(self, stored):
        self.forget_gradient_aliases()
        self.ours, self.theirs = copy.deepcopy(self.ours), copy.deepcopy(self.theirs)
        states = [copy.deepcopy(optimizer.state_dict()) for optimizer in self.optimizers]
        if stored:
            states = through_a_file(states)
        self.optimizers = [exact_sgd(module, self.foreach) for module in (self.ours, self.theirs)]
        for optimizer, state in zip(self.optimizers, states):
            optimizer.load_state_dict(state)
        self.masked.append((self.theirs["w"].detach(), self.keep))

    @invariant()
    def every_tensor_equals_its_twin(self):
        for index in range(len(self.alive) + 2):
            assert_equal(*self.pick(index))
        assert torch.equal(self.ours["w"].mask(), self.keep)
        if self.theirs["w"].grad is not None:
            assert_packed_like(self.ours["w"].grad, self.ours["w"])


TestTwins = Twins.TestCase
TestTwins.settings = settings(stateful_step_count=30)
