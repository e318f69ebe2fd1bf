"""The dense masked reference that every equivalence test compares with."""

import copy
import importlib.util
import io

import torch

import sparsetensor as st

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
# The part of its update by which a model may differ from the reference. 16-bit runs use up to half.
UPDATE_TOLERANCE = 0.15
# Each backend, with the device that it is tested on.
BACKENDS = [("torch", DEVICE), ("cpu", torch.device("cpu"))]
if importlib.util.find_spec("triton"):
    BACKENDS.append(("triton", DEVICE))


class Reference:
    """A dense copy of a model, whose pruned weights are zeroed, whose gradients are masked as they arrive,
    and whose weights are masked again after each step. `start` holds each parameter's first value."""

    def __init__(self, model, mask):
        self.model = copy.deepcopy(model)
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        self.masks = {parameters[name]: keep.bool() for name, keep in mask.items()}
        self.mask_weights()
        self.start = {parameter: parameter.detach().clone() for parameter in self.model.parameters()}
        for parameter in self.masks:
            if parameter.requires_grad:
                parameter.register_hook(
                    lambda grad, p=parameter: torch.where(self.masks[p].to(grad.device), grad, 0)
                )

    @torch.no_grad()
    def mask_weights(self):
        for parameter, keep in self.masks.items():
            parameter.masked_fill_(~keep.to(parameter.device), 0)

    def optimizer(self, make):
        """Return `make(parameters)`, with a hook that masks the weights after each step."""
        optimizer = make(self.model.parameters())
        optimizer.register_step_post_hook(lambda *_: self.mask_weights())
        return optimizer


def random_mask(model, density=0.4):
    return {name: torch.rand(p.shape) < density for name, p in model.named_parameters() if p.dim() > 1}


def twins(model, mask=None):
    """Sparsify the model, by default with a random mask. Returns it and its reference."""
    mask = random_mask(model) if mask is None else mask
    reference = Reference(model, mask)
    return st.sparsify(model, mask), reference


def pair(shape, density=0.4, dtype=torch.float64, device=DEVICE):
    """Return a SparseTensor, and an equal dense tensor made without the library."""
    values, mask = torch.randn(shape).to(device, dtype), (torch.rand(shape) < density).to(device)
    return st.SparseTensor.from_dense(values, mask), torch.where(mask, values, 0)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.to_dense(), expected.to_dense(), rtol=0, atol=0, equal_nan=True)


def assert_close(actual, expected, ulps=16):
    """Assert equality within `ulps` units in the last place of the largest finite entry.

    In 16 bits that is more than training moves a weight, so trained weights need `assert_matches`.
    """
    actual, expected = actual.detach().to_dense(), expected.detach().to_dense()
    if not expected.is_floating_point() or expected.numel() == 0:
        return assert_equal(actual, expected)
    info = torch.finfo(expected.dtype)
    if ulps * info.eps >= 1:
        raise ValueError(f"zeros would pass within {ulps} units in the last place of {expected.dtype}")
    tolerance = ulps * info.eps * max(expected.nan_to_num(0, 0, 0).abs().max().item(), info.tiny)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def assert_packed_like(tensor, parameter):
    assert type(tensor) is st.SparseTensor
    assert tensor._packed.pattern is parameter._packed.pattern
    assert len(tensor._packed.values) <= parameter.nnz + 1


def assert_matches(model, reference, ulps=256):
    """Assert that weights, their updates and gradients equal the reference's, and are zero where pruned."""
    _assert_same_updates(model, reference)
    for ours, theirs in zip(model.parameters(), reference.model.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        gradients = [] if ours.grad is None else [(ours.grad, theirs.grad)]
        for actual, expected in [(ours, theirs), *gradients]:
            assert_close(actual, expected, ulps)
            if theirs in reference.masks:
                keep = reference.masks[theirs].to(ours.device)
                assert_packed_like(actual, ours)
                assert torch.equal(actual.mask(), keep)
                assert not actual.to_dense()[~keep].any()


def _assert_same_updates(model, reference):
    """Assert that the weights are much nearer to the reference's than those are to their start.

    Packed and dense parameters are judged apart, since biases can move far more than weights.
    """
    pairs = zip(model.parameters(), reference.model.parameters(), strict=True)
    pairs = [(ours, theirs) for ours, theirs in pairs if theirs in reference.start and theirs.numel()]
    for packed in (True, False):
        moved = apart = last_place = 0
        for ours, theirs in (pair for pair in pairs if (pair[1] in reference.masks) == packed):
            actual, expected, start = (
                tensor.detach().to_dense().to("cpu", torch.float64)
                for tensor in (ours, theirs, reference.start[theirs])
            )
            moved += (expected - start).square().nansum().item()
            apart += (actual - expected).square().nansum().item()
            largest = expected.nan_to_num(0, 0, 0).abs().max().item()
            last_place = max(last_place, torch.finfo(ours.dtype).eps * largest)
        # Among few weights, one that rounds the other way can be as far off as all have moved.
        assert apart**0.5 <= UPDATE_TOLERANCE * moved**0.5 + last_place, (
            f"the weights are {apart**0.5:.3g} from the reference's, which moved by {moved**0.5:.3g}"
        )


def step(model, optimizer, inputs, clip=None):
    """Take one ordinary training step, and return the output."""
    optimizer.zero_grad()
    output = model(inputs)
    (output - 0.5).square().mean().backward()
    if clip is not None:
        clip(list(model.parameters()))
    optimizer.step()
    return output


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3)


def train_both(model, reference, make_inputs, make_optimizer=sgd, steps=3, clip=None, ulps=256):
    """Train the model and its reference side by side, comparing at every step."""
    ours, theirs = make_optimizer(model.parameters()), reference.optimizer(make_optimizer)
    for _ in range(steps):
        inputs = make_inputs()
        assert_close(step(model, ours, inputs, clip), step(reference.model, theirs, inputs, clip), ulps)
        assert_matches(model, reference, ulps)
    return ours, theirs


def through_a_file(value, **options):
    """Return what `torch.load` gives for what `torch.save` wrote."""
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def masks_of(model):
    """Return the packed parameters' masks by name, as lists."""
    return {name: p.mask().tolist() for name, p in model.named_parameters() if isinstance(p, st.SparseTensor)}


def assert_state_packed(optimizer):
    """Assert that each packed parameter's state shares its mask. Returns how many there are."""
    packed = [(p, state) for p, state in optimizer.state.items() if isinstance(p, st.SparseTensor)]
    for parameter, state in packed:
        for value in state.values():
            if value.dim():
                assert_packed_like(value, parameter)
    return len(packed)


def assert_same_state(model, other):
    """Assert that two models' state dicts have the same keys, bits and masks."""
    ours, theirs = model.state_dict(), other.state_dict()
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert type(tensor) is type(theirs[name]), name
        assert_equal(tensor, theirs[name])
        if isinstance(tensor, st.SparseTensor):
            assert torch.equal(tensor.mask(), theirs[name].mask()), name


def assert_trained_alike(model, reference, start, fraction):
    """Assert that the model has the reference's masks and updates.

    The two may differ by `fraction` of the distance that the reference has moved from the model `start`.
    """
    moved = apart = 0
    for ours, theirs, first in zip(*(m.parameters() for m in (model, reference.model, start)), strict=True):
        assert isinstance(ours, st.SparseTensor) == (theirs in reference.masks)
        keep = reference.masks.get(theirs, torch.tensor(True)).to(theirs.device)
        assert not isinstance(ours, st.SparseTensor) or torch.equal(ours.mask(), keep)
        moved += (theirs - first.to(theirs.device) * keep).square().sum().item()
        apart += (ours.to_dense() - theirs).square().sum().item()
    assert moved > 0 and (apart / moved) ** 0.5 <= fraction, (apart / moved) ** 0.5
