"""Checkpoints that other libraries have written."""

import argparse
import os
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint
from torch import nn

import sparsetensor as st
from sparsetensor.cli import main
from tests.files.test_sources import assert_read, blank, in_tmp_path, weights  # noqa: F401


def dense(seed=0):
    model = blank()
    model.load_state_dict(weights(seed))
    return model


def test_timms_checkpoint_with_an_average():
    utils = pytest.importorskip("timm.utils")
    model, average = dense(), utils.ModelEmaV3(dense(1))
    optimizer = torch.optim.AdamW(model.parameters())
    saver = utils.CheckpointSaver(
        model, optimizer, argparse.Namespace(model="net"), average, checkpoint_dir="."
    )
    saver.save_checkpoint(0, metric=0.5)
    with pytest.raises(ValueError, match="several models, under 'state_dict', 'state_dict_ema'"):
        st.load(blank(), "model_best.pth.tar")
    assert_read("model_best.pth.tar", key="state_dict")
    assert_read("model_best.pth.tar", seed=1, key="state_dict_ema")


@pytest.mark.filterwarnings("ignore:Attribute 'teacher'")
def test_lightnings_checkpoint_with_any_hyperparameters():
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Task(lightning.LightningModule):
        def __init__(self, options, root, teacher):
            super().__init__()
            self.save_hyperparameters()
            for name, layer in dense().named_children():
                self.add_module(name, layer)

    trainer = lightning.Trainer(accelerator="cpu", logger=False, plugins=LightningEnvironment())
    trainer.strategy.connect(Task(argparse.Namespace(lr=0.1), Path("data"), nn.Linear(2, 2)))
    trainer.save_checkpoint("last.ckpt")
    assert_read("last.ckpt")


def test_a_sharded_variant_in_the_hubs_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    model.lm_head.weight.data[:, ::2] = 0
    model.save_pretrained("cache/blobs", variant="fp16", max_shard_size="4KB")
    Path("cache/snapshots/abc").mkdir(parents=True)
    for number, name in enumerate(os.listdir("cache/blobs")):
        os.rename(f"cache/blobs/{name}", f"cache/blobs/{number}")
        os.symlink(f"../../blobs/{number}", f"cache/snapshots/abc/{name}")
    with pytest.raises(ValueError, match="the subfolder that holds the weights"):
        st.load(model, "cache")
    assert main(["pack", "cache/snapshots/abc", "packed"]) == 0 and main(["unpack", "packed", "back"]) == 0
    assert sorted(os.listdir("back")) == ["config.json", "generation_config.json", "model.safetensors"]
    back = transformers.GPT2LMHeadModel.from_pretrained("back")
    torch.testing.assert_close(back.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_is_read_once_joined_as_the_error_says():
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    torch.distributed.checkpoint.save({"model": weights()}, checkpoint_id="shards", no_dist=True)
    with pytest.raises(ValueError, match="dcp_to_torch_save"):
        st.load(blank(), "shards")
    dcp_to_torch_save("shards", "joined.pt")
    assert_read("joined.pt")
