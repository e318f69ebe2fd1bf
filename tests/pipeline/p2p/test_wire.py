"""The wire format alone: from tensors to descriptions and bytes, and back."""

import copy
import json
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as s

import sparsetensor as st
from sparsetensor.pipeline.p2p import encoder, envelopes, trees
from sparsetensor.pipeline.p2p.decoder import Decoder
from sparsetensor.pipeline.p2p.encoder import Encoder, sendable
from tests.pipeline.p2p.messages import ALL_DTYPES, assert_same_bits, awkward_message, random_bits
from tests.reference import BACKENDS

CPU = torch.device("cpu")


def encoded(message, coder=None):
    coder = coder or Encoder(pack_zeros=True)
    tree, tensors = trees.flatten(message)
    each = [coder.encode(sendable(tensor), cache_mask=True) for tensor in tensors]
    description = json.loads(json.dumps([tree, [one for one, _ in each], coder.evict_masks()]))
    return description, [part for _, parts in each for part in parts]


def decoded(description, parts, coder=None, device=CPU):
    incoming = (coder or Decoder(device)).expect(description)
    if [part.nbytes for part in parts] != [part.nbytes for part in incoming.parts]:
        raise ValueError("a transport refuses buffers of other lengths")
    for receive_buffer, part in zip(incoming.parts, parts):
        if len(part):
            receive_buffer.view(torch.uint8).copy_(part.view(torch.uint8))
    return incoming.resolve_masks()()


def size(parts):
    return sum(part.nbytes for part in parts)


@given(s.sampled_from(ALL_DTYPES), s.integers(0, 20_000), s.floats(0, 1), s.integers(0, 99))
def test_any_tensor_comes_back_bit_for_bit_and_is_never_larger(dtype, length, zeros, seed):
    torch.manual_seed(seed)
    tensor = random_bits((length,), dtype, zeros)
    description, parts = encoded(tensor)
    assert_same_bits(decoded(description, parts), tensor)
    assert size(parts) <= tensor.nbytes


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_nine_tenths_of_zeros_take_under_15_percent(backend, device):
    tensor = random_bits((130, 101), torch.float32, 0.9).to(device)
    tensor[0, :3] = torch.tensor([-0.0, torch.nan, 0.0])
    with st.backend(backend):
        description, parts = encoded(tensor)
        assert_same_bits(decoded(description, parts, device=device), tensor)
    assert size(parts) + envelopes.SIZE <= 0.15 * tensor.nbytes


def test_a_tensor_without_zeros_is_not_copied():
    tensor = torch.randn(300, 300).t()
    _, parts = encoded(tensor)
    assert [part.data_ptr() for part in parts] == [tensor.data_ptr()]


def test_a_mask_travels_once_and_the_peer_drops_the_oldest(monkeypatch):
    monkeypatch.setattr(encoder, "MASK_CACHE_BYTES", 5_000)
    sender, receiver = Encoder(pack_zeros=True), Decoder(CPU)
    kept = st.SparseTensor.from_dense(torch.randn(100, 100), torch.rand(100, 100) < 0.1)
    for turn in range(20):
        passing = st.SparseTensor.from_dense(torch.randn(100, 100), torch.rand(100, 100) < 0.1)
        assert_same_bits(decoded(*encoded(passing, sender), receiver), passing)
        description, parts = encoded(kept * turn, sender)
        assert_same_bits(decoded(description, parts, receiver), kept * turn)
        assert size(parts) == 4 * (kept.nnz + 1) + (1250 if turn == 0 else 0)
    assert len(receiver._masks) <= 5


def test_a_mask_that_is_larger_than_the_cache_travels_once(monkeypatch):
    monkeypatch.setattr(encoder, "MASK_CACHE_BYTES", 0)
    sender, receiver = Encoder(pack_zeros=True), Decoder(CPU)
    tensor = st.SparseTensor.from_dense(torch.randn(100, 100), torch.rand(100, 100) < 0.1)
    for mask_bytes in (1250, 0, 0):
        description, parts = encoded(tensor, sender)
        assert_same_bits(decoded(description, parts, receiver), tensor)
        assert size(parts) == 4 * (tensor.nnz + 1) + mask_bytes


def test_two_ranks_that_echo_masks_do_not_keep_them_for_ever(monkeypatch):
    monkeypatch.setattr(encoder, "MASK_CACHE_BYTES", 5_000)
    there, back = ((Encoder(pack_zeros=True), Decoder(CPU)) for _ in range(2))
    for _ in range(20):
        message = st.SparseTensor.from_dense(torch.randn(100, 100), torch.rand(100, 100) < 0.1)
        for sender, receiver in (there, back):
            message = decoded(*encoded(message, sender), receiver)
    assert len(receiver._masks) <= 6


@pytest.mark.parametrize("density", [0.01, 0.3])
def test_a_known_mask_is_not_made_again_on_the_device(density):
    """`meta` is the second device. Nothing but the decoder holds the pattern between two messages."""
    sender, receiver = Encoder(pack_zeros=True), Decoder(torch.device("meta"))
    tensor, patterns = st.SparseTensor.from_dense(torch.randn(99, 99), torch.rand(99, 99) < density), []
    for _ in range(3):
        description, parts = encoded(tensor, sender)
        description[1][0][3] = True  # It says that the tensor comes from an accelerator.
        patterns.append(weakref.ref(decoded(description, parts, receiver)._packed.pattern))
    assert patterns[0]().device.type == "meta" and all(ref() is patterns[0]() for ref in patterns)


JUNK = s.recursive(
    s.none() | s.booleans() | s.integers(-2, 2**70) | s.sampled_from(["", "raw", "known", "int8", "tensor"]),
    lambda inner: s.lists(inner, max_size=4),
)


@pytest.fixture(scope="module")
def sample():
    return encoded(awkward_message())


@given(s.data())
def test_a_changed_description_is_refused_or_harmless(sample, data):
    original, parts = sample
    node = description = copy.deepcopy(original)
    while True:
        place = data.draw(s.integers(0, len(node) - 1))
        if not (isinstance(node[place], list) and node[place] and data.draw(s.integers(0, 5))):
            break
        node = node[place]
    node[place] = data.draw(JUNK)
    try:
        message = decoded(description, parts)
    except ValueError:
        return
    for tensor in trees.tensors_in(message):
        assert tensor.to_dense().clone().shape == tensor.shape


@pytest.mark.parametrize("density", [0.01, 0.3])
def test_a_mask_that_does_not_fit_its_values_is_refused(density):
    dense, keep = torch.randn(99, 99), torch.rand(99, 99) < density
    for tensor in (st.SparseTensor.from_dense(dense, keep), dense.where(keep, 0)):
        description, (mask, values) = encoded(tensor)
        with pytest.raises(ValueError):
            decoded(description, [torch.full_like(mask, 127), values])


def test_every_changed_byte_of_an_envelope_is_refused():
    (block,) = envelopes.encode(["tuple", [1, 2]])
    block = bytearray(block.numpy())
    assert envelopes.decode(block).description(b"") == ["tuple", [1, 2]]
    for place in range(16 + len('["tuple",[1,2]]')):
        changed = block.copy()
        changed[place] ^= 1
        with pytest.raises(ValueError):
            envelopes.decode(changed).description(b"")


@pytest.mark.parametrize(
    "message", [object(), {1, 2}, torch.eye(2).to_sparse(), torch.ones(2, device="meta")]
)
def test_what_would_need_pickle_is_refused(message):
    with pytest.raises(TypeError, match="travel"):
        encoded([message])
