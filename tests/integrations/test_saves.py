"""Every way to save a Hugging Face model, in any order and over one folder."""

import copy
import gc
import json
import os
import re
import shutil
import tempfile
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as s
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, Trainer, TrainingArguments

import sparsetensor as st
from sparsetensor.integrations.huggingface import from_pretrained, save_pretrained
from sparsetensor.integrations.peft import keep_sparse
from tests.integrations.families import assert_same_model, dense_model, packed_model
from tests.integrations.local_hub import local_hub
from tests.integrations.test_folders import FIXTURES, files_in
from tests.processes import run_python
from tests.reference import assert_equal, assert_same_state, masks_of

SHARDS = s.sampled_from(["50GB", "12kB"])
TWO_SAVES = "Delete the older ones"


def adapted(model):
    return peft.get_peft_model(model, keep_sparse(peft.LoraConfig(r=2, init_lora_weights=False)))


def save_and_be_killed(model, folder, renames):
    """Copy the folder as it is before one of a save's renames, and put that copy in its place afterwards."""
    calls, rename, frozen = iter(range(100)), Path.rename, folder.with_name("frozen")

    def renaming(source, target):
        if next(calls) == renames:
            shutil.copytree(folder, frozen)
        return rename(source, target)

    with mock.patch.object(Path, "rename", renaming):
        save_pretrained(model, folder, max_shard_size="30kB")
    if frozen.exists():
        shutil.rmtree(folder)
        frozen.rename(folder)


def finish_as_told(folder):
    with pytest.raises(ValueError, match="was killed") as caught:
        from_pretrained(folder)
    with pytest.raises(ValueError, match="was killed"):
        st.load(dense_model("tied llama"), folder)
    for file in Path(re.search("move the files of '(.*?)'", str(caught.value))[1]).iterdir():
        file.replace(folder / file.name)
    if older := [path for path in folder.glob("model*") if not path.name.startswith("model.packed")]:
        with pytest.raises(ValueError, match=TWO_SAVES):
            from_pretrained(folder)
        for path in older:
            path.unlink()


class Saves(RuleBasedStateMachine):
    """`saved` is a copy of what was saved last. Only `may_be_refused` lets a loader refuse the folder."""

    @initialize(seed=s.integers(0, 9))
    def start(self, seed):
        torch.manual_seed(seed)
        self.root = Path(tempfile.mkdtemp())
        self.folder, self.model = self.root / "model", packed_model("tied llama")
        self.ours("50GB")
        self.model = from_pretrained(self.folder)
        self.best = copy.deepcopy(self.model)

    def teardown(self):
        shutil.rmtree(getattr(self, "root", ""), ignore_errors=True)

    def note(self, saved, *, has_masks=True, may_be_refused=False):
        self.saved, self.has_masks, self.may_be_refused = copy.deepcopy(saved), has_masks, may_be_refused
        self.is_checked = False
        with torch.no_grad():  # No two saves hold the same weights.
            for parameter in self.model.parameters():
                parameter.mul_(0.9)

    def note_stock_save(self, saved, *, names_its_weights):
        """transformers deletes only old shards, so files of an earlier save may be left."""
        names = [path.name for path in self.folder.iterdir()]
        has_packed = any(name.startswith("model.packed") for name in names)
        has_both_forms = "model.safetensors" in names and any(name.startswith("model-") for name in names)
        self.note(
            saved, has_masks=False, may_be_refused=has_both_forms or (has_packed and not names_its_weights)
        )

    @rule()
    def prune_further(self):
        self.best, weight = copy.deepcopy(self.model), self.model.model.layers[0].mlp.up_proj.weight
        st.sparsify(
            self.model, {"model.layers.0.mlp.up_proj": weight.mask() & (torch.rand(weight.shape) < 0.8)}
        )

    @rule(shard=SHARDS)
    def ours(self, shard):
        save_pretrained(self.model, self.folder, max_shard_size=shard)
        self.note(self.model)

    @rule(shard=SHARDS)
    def its_own(self, shard):
        self.model.save_pretrained(self.folder, max_shard_size=shard)
        self.note(self.model)

    @rule(shard=SHARDS, is_dense=s.booleans())
    def its_own_with_a_state_dict(self, shard, is_dense):
        best = st.densify(copy.deepcopy(self.best)) if is_dense else self.best
        self.model.save_pretrained(self.folder, state_dict=best.state_dict(), max_shard_size=shard)
        self.note(best, has_masks=not is_dense)

    @rule()
    def by_trainer(self):
        Trainer(self.model, TrainingArguments(self.root / "run", use_cpu=True)).save_model(self.folder)
        self.note(self.model)

    @rule(shard=SHARDS)
    def densified(self, shard):
        (dense := st.densify(copy.deepcopy(self.model))).save_pretrained(self.folder, max_shard_size=shard)
        self.note(dense, has_masks=False)

    @rule(shard=SHARDS, is_from_the_file=s.booleans())
    def a_dense_model_from_its_config(self, shard, is_from_the_file):
        config = AutoConfig.from_pretrained(self.folder) if is_from_the_file else self.model.config
        dense = AutoModelForCausalLM.from_config(copy.deepcopy(config))
        dense.save_pretrained(self.folder, max_shard_size=shard)
        self.note_stock_save(dense, names_its_weights=hasattr(config, "quantization_config"))

    @rule(shard=SHARDS)
    def its_base_alone(self, shard):
        (base := copy.deepcopy(self.model.model)).save_pretrained(self.folder, max_shard_size=shard)
        self.note_stock_save(base, names_its_weights=True)

    @rule(shard=SHARDS)
    def another_model_packed_in_memory(self, shard):
        (other := packed_model("tied llama")).save_pretrained(self.folder, max_shard_size=shard)
        self.note_stock_save(other, names_its_weights=False)

    @precondition(lambda self: self.has_masks)
    @rule()
    def its_config_again(self):
        self.model.config.save_pretrained(self.folder)
        self.is_checked = False

    @rule(is_its_own=s.booleans())
    def an_adapter_and_then_its_merge(self, is_its_own):
        before, model = files_in(self.folder), adapted(copy.deepcopy(self.model))
        model.save_pretrained(self.folder)
        merged = model.merge_and_unload()
        with pytest.raises(ValueError, match="holds an adapter"):
            (merged.save_pretrained if is_its_own else partial(save_pretrained, merged))(self.folder)
        for name in files_in(self.folder).keys() - before.keys():
            (self.folder / name).unlink()
        assert files_in(self.folder) == before

    @precondition(lambda self: not self.may_be_refused)
    @rule(renames=s.integers(0, 12))
    def killed(self, renames):
        save_and_be_killed(self.model, self.folder, renames)
        if not (self.folder / "config.json").exists():
            finish_as_told(self.folder)
        if renames < 2:  # The old config has not moved yet.
            self.is_checked = False
        else:
            self.note(self.model)

    @precondition(lambda self: self.has_masks)
    @rule()
    def go_on_from_the_folder(self):
        self.model = from_pretrained(self.folder)

    @invariant()
    def each_loader_gives_what_was_saved_last(self):
        if self.is_checked:
            return
        self.is_checked, is_base = True, not hasattr(self.saved, "lm_head")
        stock = AutoModel if is_base else AutoModelForCausalLM
        blank = dense_model("tied llama")
        loaders = [from_pretrained, partial(st.load, blank.model if is_base else blank)]
        # Among dense files alone, transformers itself prefers an old single file to new shards.
        for load in loaders + [stock.from_pretrained] * (not self.may_be_refused):
            try:
                loaded = load(self.folder)
            except ValueError as error:
                assert self.may_be_refused and TWO_SAVES in str(error)
                continue
            ours, theirs = loaded.state_dict(), self.saved.state_dict()
            assert type(loaded) is type(self.saved) and ours.keys() == theirs.keys()
            for name in ours:
                assert_equal(ours[name], theirs[name])
            assert not self.has_masks or masks_of(loaded) == masks_of(self.saved)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:nothing was packed")
def test_saves_in_any_order():
    examples = max(2, settings().max_examples // 10)
    run_state_machine_as_test(Saves, settings=settings(max_examples=examples, stateful_step_count=10))


@pytest.mark.parametrize("old", ["packed", "dense"])
def test_after_a_kill_among_the_renames_the_error_says_how_to_finish(old, tmp_path):
    first, second, folder = packed_model("tied llama"), packed_model("tied llama"), tmp_path / "model"
    for renames in range(2, 7):
        shutil.rmtree(folder, ignore_errors=True)
        (save_pretrained if old == "packed" else type(first).save_pretrained)(first, folder)
        save_and_be_killed(second, folder, renames)
        finish_as_told(folder)
        assert_same_model(from_pretrained(folder), second)
    save_pretrained(first, folder)
    assert not list(folder.glob(".*"))


@pytest.mark.filterwarnings("ignore:nothing was packed")
def test_a_dense_save_with_the_config_of_a_version_1_folder_never_loads_the_old_weights(tmp_path):
    shutil.copytree(FIXTURES / "folder_v1" / "saved", tmp_path / "old")
    for dense in (from_pretrained(tmp_path / "old").config, AutoConfig.from_pretrained(tmp_path / "old")):
        (dense := AutoModelForCausalLM.from_config(dense).eval()).save_pretrained(tmp_path / "new")
        assert_same_state(from_pretrained(tmp_path / "new"), dense)
    dense.save_pretrained(tmp_path / "old")
    with pytest.raises(ValueError, match=TWO_SAVES):
        from_pretrained(tmp_path / "old")


def test_an_adapter_of_a_loaded_model_is_saved_from_the_given_state_dict(tmp_path):
    save_pretrained(packed_model("llama"), tmp_path / "base")
    model = from_pretrained(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False))
    best = {name: tensor * 2 for name, tensor in model.state_dict().items()}
    model.save_pretrained(tmp_path / "adapter", state_dict=best)
    stored = peft.load_peft_weights(str(tmp_path / "adapter"), "cpu")
    name = "model.layers.0.self_attn.q_proj.lora_A"
    assert_equal(stored[f"base_model.model.{name}.weight"], best[f"{name}.default.weight"])


def test_a_loaded_model_is_freed_at_once_and_saves_even_as_a_temporary(tmp_path):
    save_pretrained(model := packed_model("llama"), tmp_path / "first")
    from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    copy.deepcopy(from_pretrained(tmp_path / "second")).save_pretrained(tmp_path / "third")
    gc.disable()
    try:
        assert_same_model(loaded := from_pretrained(tmp_path / "third"), model)
        weight = weakref.ref(loaded.lm_head.weight)
        del loaded
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_each_way_to_the_hub_uploads_a_packed_folder(tmp_path):
    save_pretrained(model := packed_model("llama"), tmp_path / "source")
    with local_hub(tmp_path / "hub") as address:
        source = f"""
            import os
            from huggingface_hub import create_repo, upload_folder
            from sparsetensor.integrations.huggingface import from_pretrained
            os.chdir({str(tmp_path)!r})
            create_repo("user/ours", exist_ok=True)
            upload_folder(repo_id="user/ours", folder_path="source")
            model = from_pretrained("source")
            model.push_to_hub("user/pushed")
            model.save_pretrained("copy", push_to_hub=True, repo_id="user/saved")
        """
        environment = {"HF_ENDPOINT": address, "HF_TOKEN": "hf_test", "HF_HOME": str(tmp_path / "home")}
        run_python(source, **environment, HF_HUB_DISABLE_XET="1", HF_HUB_OFFLINE=None, NO_PROXY="127.0.0.1")
    assert sorted(os.listdir(tmp_path / "hub")) == ["ours", "pushed", "saved"]
    for folder in (tmp_path / "hub").iterdir():
        assert_same_model(from_pretrained(folder), model)
        assert "is packed" in json.loads((folder / "config.json").read_text())["transformers_weights"]
