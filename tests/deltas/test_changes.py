"""`Subscriber.changes` turns one Hugging Face checkpoint into the next, as vLLM's receiver would apply it."""

import copy

import pytest
import safetensors.torch
import torch
import transformers

import sparsetensor as st
from tests.deltas.models import nudge, snapshot

SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def checkpoint(model, folder):
    st.densify(copy.deepcopy(model)).bfloat16().save_pretrained(folder)
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {"tie_word_embeddings": True}), ("mixtral", {}), ("xlm-roberta", {"is_decoder": True})],
)
def test_changes_have_the_names_and_positions_of_the_checkpoint(kind, options, tmp_path):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    worker, served = copy.deepcopy(model).bfloat16(), checkpoint(model, tmp_path / "start")
    assert served.keys() != model.state_dict().keys()
    publisher = st.deltas.Publisher(model, tmp_path / "run", torch.bfloat16)
    subscriber = st.deltas.Subscriber(worker, tmp_path / "run")
    for version in range(1, 5):
        nudge(model)
        if version == 3:
            st.sparsify(model, st.pruning.magnitude(model, 0.5))
        publisher.publish()
        before = snapshot(worker)
        for name, indices, values, full_shape in subscriber.changes(version):
            assert indices.dtype is torch.int32 and values.dtype is torch.bfloat16
            assert indices.shape == values.shape == (len(indices),) and (indices.diff() > 0).all()
            assert full_shape == served[name].shape and (served[name].view(-1)[indices] != values).all()
            served[name].view(-1)[indices] = values
        assert snapshot(worker) == before
        torch.testing.assert_close(served, checkpoint(model, tmp_path / str(version)), rtol=0, atol=0)
        subscriber.update(version)
    assert not list(subscriber.changes(4))
