"""`data_ptr()`, and the safetensors writers that read through it."""

import ctypes
import gc
import weakref

import pytest
import safetensors.torch

import sparsetensor as st
from tests import architectures
from tests.reference import DTYPES, assert_matches, pair, twins


def test_addresses_tell_aliases_apart():
    t = pair((3, 3))[0]
    assert t.data_ptr() == t.detach().data_ptr() == t[0].data_ptr() == t[1].untyped_storage().data_ptr()
    assert t[0].data_ptr() < t[1].data_ptr() == t.data_ptr() + 24
    assert len({t.data_ptr(), t[1].data_ptr(), t.clone().data_ptr(), 0}) == 4


def test_no_one_else_can_read_or_write_through_one():
    address = pair((3, 3))[0].data_ptr()
    with pytest.raises(ctypes.ArgumentError, match=r"to_dense"):
        ctypes.memset(address, 0, 8)
    with pytest.raises(TypeError):
        range(address)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["tied", "conv"])
def test_safetensors_writes_the_dense_file_and_loads_it(name, dtype, tmp_path):
    model, reference = twins(architectures.build(name, dtype=dtype)[0])
    safetensors.torch.save_model(model, tmp_path / "ours")
    safetensors.torch.save_model(reference.model, tmp_path / "theirs")
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    for parameter in model.parameters():
        parameter.data.zero_()
    safetensors.torch.load_model(model, tmp_path / "ours")
    assert_matches(model, reference, ulps=0)


def test_a_slice_is_written_as_itself():
    ours, theirs = pair((4, 5))
    assert safetensors.torch.save({"x": ours[1:3]}) == safetensors.torch.save({"x": theirs[1:3]})


def test_the_dense_images_go_when_the_writer_returns(monkeypatch):
    images, dense_copy = [], st.tensor.interop.addresses.dense_copy

    def watched(tensor):
        images.append(weakref.ref(image := dense_copy(tensor)))
        return image

    monkeypatch.setattr(st.tensor.interop.addresses, "dense_copy", watched)
    tensor = pair((4, 5), device="cpu")[0]
    gc.disable()
    try:
        safetensors.torch.save({"x": tensor})
        assert [image() for image in images] == [None]
    finally:
        gc.enable()
