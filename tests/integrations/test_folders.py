"""Packed Hugging Face folders: saving them, and loading them through transformers and by our own call."""

import copy
import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import sparsetensor as st
from sparsetensor.cli import main
from sparsetensor.files import packed
from sparsetensor.integrations.huggingface import from_pretrained, save_pretrained
from tests.integrations.families import FAMILIES, assert_same_model, dense_model, outputs, packed_model
from tests.processes import ROOT, run_python, run_ranks
from tests.recording_cuda import recording_cuda
from tests.reference import assert_equal, assert_same_state, masks_of, through_a_file

pytestmark = pytest.mark.filterwarnings("error::sparsetensor.SparsityWarning")
FIXTURES = ROOT / "tests" / "fixtures"


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def by_its_zeros(model):
    """Return a copy whose masks are its nonzeros, as they are after a dense checkpoint."""
    masks = {
        name: p.to_dense() != 0 for name, p in model.named_parameters() if isinstance(p, st.SparseTensor)
    }
    return st.sparsify(copy.deepcopy(model), masks)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_trip_is_exact_and_packed(family, tmp_path):
    model = packed_model(family, torch.bfloat16)
    save_pretrained(model, tmp_path / "packed", max_shard_size="20kB")
    loaded, report = type(model).from_pretrained(tmp_path / "packed", output_loading_info=True)
    assert not any(report.values())
    assert_same_model(loaded, model)
    assert_same_model(from_pretrained(tmp_path / "packed"), model)

    save_pretrained(loaded, tmp_path / "again", max_shard_size="20kB")
    again, first = files_in(tmp_path / "again"), files_in(tmp_path / "packed")
    assert {name: again[name] for name in again if "safetensors" in name}.items() <= first.items()

    # Unpacked, it is the folder that transformers writes of the dense model, name for name.
    main(["unpack", str(tmp_path / "packed"), str(tmp_path / "unpacked")])
    st.densify(copy.deepcopy(model)).save_pretrained(tmp_path / "dense")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("unpacked", "dense"))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
    ours, theirs = (
        json.loads((tmp_path / name / "config.json").read_text()) for name in ("unpacked", "dense")
    )
    assert ours == theirs

    assert_same_model(from_pretrained(tmp_path / "dense"), by_its_zeros(model))
    main(["pack", str(tmp_path / "dense"), str(tmp_path / "by-pack")])
    assert torch.equal(outputs(from_pretrained(tmp_path / "by-pack")), outputs(by_its_zeros(model)))


@pytest.mark.parametrize("family", ["tied llama", "mixtral", "llava", "t5"])
@pytest.mark.parametrize("shard", ["50GB", "3kB"])
def test_the_models_own_save_is_packed_once_it_was_loaded_packed(family, shard, tmp_path):
    model = packed_model(family)
    save_pretrained(model, tmp_path)
    loaded = from_pretrained(tmp_path)
    for each in (model, loaded):
        with torch.no_grad():
            for parameter in each.parameters():
                parameter.mul_(0.5)
    loaded.save_pretrained(tmp_path, max_shard_size=shard)
    assert not list(tmp_path.glob("model.packed*"))
    assert_same_model(type(model).from_pretrained(tmp_path), model)
    assert_same_model(from_pretrained(tmp_path), model)
    main(["unpack", str(tmp_path), str(tmp_path / "dense")])
    assert_same_model(type(model).from_pretrained(tmp_path / "dense"), st.densify(model))


def test_a_model_that_is_dense_again_saves_an_ordinary_folder(tmp_path):
    save_pretrained(model := packed_model("mixtral"), tmp_path / "packed")
    loaded = from_pretrained(tmp_path / "packed")
    loaded.save_pretrained(tmp_path / "ours")
    st.densify(loaded).save_pretrained(tmp_path / "ours")
    st.densify(model).save_pretrained(tmp_path / "theirs")
    assert "sparsetensor" not in (tmp_path / "ours" / "config.json").read_text()
    assert (
        files_in(tmp_path / "ours")["model.safetensors"] == files_in(tmp_path / "theirs")["model.safetensors"]
    )


def test_a_packed_weight_that_transformers_would_compute_afresh_is_stored(tmp_path):
    model = st.sparsify(dense_model("marian"), {"model.encoder.embed_positions": torch.eye(32)})
    save_pretrained(model, tmp_path)
    assert_same_model(from_pretrained(tmp_path), model)


@pytest.mark.slow
def test_without_the_import_no_folder_loads(tmp_path):
    save_pretrained(packed_model("llama"), tmp_path / "whole")
    save_pretrained(packed_model("llama"), tmp_path / "shards", max_shard_size="20kB")
    from_pretrained(tmp_path / "whole").save_pretrained(tmp_path / "by-transformers")
    run_python(f"""
        import os, pytest, sparsetensor, transformers
        os.chdir({str(tmp_path)!r})
        load = transformers.AutoModelForCausalLM.from_pretrained
        for folder in ("whole", "shards", "by-transformers"):
            with pytest.raises(ValueError, match="first run: import sparsetensor.integrations.huggingface"):
                load(folder, ignore_mismatched_sizes=True)
        import sparsetensor.integrations.huggingface
        for folder in ("whole", "shards", "by-transformers"):
            assert type(load(folder).lm_head.weight) is sparsetensor.SparseTensor
    """)


def test_the_generation_config_is_kept_and_generation_is_unchanged(tmp_path):
    model = packed_model("llama")
    model.generation_config.update(eos_token_id=[5, 9], repetition_penalty=1.5, max_new_tokens=6)
    model.generation_config.temperature = 0.3  # Unused without sampling, so transformers would not save it.
    save_pretrained(model, tmp_path)
    loaded = from_pretrained(tmp_path)
    assert loaded.generation_config.eos_token_id == [5, 9] and loaded.generation_config.temperature == 0.3
    prompt = torch.tensor([[3, 4, 7]])
    assert torch.equal(loaded.generate(prompt), st.densify(copy.deepcopy(model)).generate(prompt))
    (tokenizer := transformers.ByT5Tokenizer()).save_pretrained(tmp_path)
    ours = transformers.pipeline("text-generation", str(tmp_path), device="cpu")
    theirs = transformers.pipeline("text-generation", st.densify(model), tokenizer=tokenizer, device="cpu")
    assert type(ours.model.lm_head.weight) is st.SparseTensor
    assert ours("1 + 2", do_sample=False) == theirs("1 + 2", do_sample=False)


@pytest.mark.parametrize("is_packed", [True, False])
def test_options_are_passed_on(is_packed, tmp_path):
    model = by_its_zeros(packed_model("t5"))
    (save_pretrained if is_packed else type(model).save_pretrained)(model, tmp_path / "inner")
    stock = type(model).from_pretrained(tmp_path / "inner", dtype=torch.float16) if not is_packed else None
    loaded, report = from_pretrained(
        tmp_path,
        subfolder="inner",
        dtype=torch.float16,
        device_map="cpu",
        use_cache=False,
        output_loading_info=True,
    )
    assert not any(report.values()) and not loaded.config.use_cache and masks_of(loaded) == masks_of(model)
    for name, parameter in loaded.named_parameters():
        assert parameter.dtype == (torch.float32 if ".wo." in name else torch.float16)
        assert_equal(parameter, model.get_parameter(name).to(parameter.dtype))
        assert stock is None or stock.get_parameter(name).dtype == parameter.dtype


def test_a_subfolder_is_loaded_and_not_the_packed_model_around_it(tmp_path):
    save_pretrained(packed_model("llama"), tmp_path)
    (inner := by_its_zeros(packed_model("llama"))).save_pretrained(tmp_path / "inner")
    assert_same_model(loaded := from_pretrained(tmp_path, subfolder="inner"), inner)
    assert str(loaded.config.name_or_path) == str(tmp_path)


def test_another_class_takes_the_weights_that_it_has(tmp_path):
    save_pretrained(model := packed_model("tied llama"), tmp_path / "causal")
    assert_same_state(from_pretrained(tmp_path / "causal", AutoModel), model.model)
    classifier = from_pretrained(tmp_path / "causal", AutoModelForSequenceClassification, num_labels=5)
    assert_same_state(classifier.model, model.model)
    save_pretrained(st.sparsify(classifier, {"score": torch.eye(5, 32)}), tmp_path / "classifier")
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        from_pretrained(tmp_path / "classifier", num_labels=3)
    other = from_pretrained(tmp_path / "classifier", num_labels=3, ignore_mismatched_sizes=True)
    assert other.score.weight.shape == (3, 32) and other.score.weight.isfinite().all()


def test_device_map_auto_counts_packed_bytes_and_disk_offload_computes_alike(tmp_path):
    save_pretrained(model := packed_model("llama", density=0.1), tmp_path / "packed")
    sizes = st.summary(model)
    loaded = from_pretrained(
        tmp_path / "packed", device_map="auto", max_memory={"cpu": sizes.dense_bytes // 2}
    )
    assert_same_model(loaded, model)
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"), "cpu")
    places |= {"model.layers.1": "disk", "lm_head": "disk"}
    offloaded = from_pretrained(tmp_path / "packed", device_map=places, offload_folder=tmp_path / "disk")
    torch.testing.assert_close(outputs(offloaded), outputs(model))
    for save in (partial(save_pretrained, offloaded), offloaded.save_pretrained):
        with pytest.raises(ValueError, match="without a device_map that offloads"):
            save(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(("dtype", "packed_from"), [(torch.bfloat16, 0.1), (torch.float32, 0.05)])
def test_a_weight_with_too_few_zeros_stays_dense(dtype, packed_from, tmp_path):
    model = dense_model("llama")
    mlp = model.model.layers[0].mlp
    shares = {mlp.gate_proj: 0.02, mlp.up_proj: 0.05, mlp.down_proj: 0.1, model.lm_head: 1}
    with torch.no_grad():
        for layer, share in shares.items():
            layer.weight.view(-1)[: round(share * layer.weight.numel())] *= -0.0
    model.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path, dtype=dtype)
    expected = {name for name, layer in model.named_modules() if packed_from <= shares.get(layer, 0) < 1}
    assert {name.removesuffix(".weight") for name in masks_of(loaded)} == expected
    assert all(row.packed_bytes <= row.dense_bytes for row in st.summary(loaded).rows)


def test_a_model_that_is_not_pruned_comes_back_ordinary_with_a_warning(tmp_path):
    (model := dense_model("bert")).save_pretrained(tmp_path)
    with pytest.warns(st.SparsityWarning, match="nothing was packed"):
        loaded = from_pretrained(tmp_path)
    assert_same_model(loaded, model)
    assert not hasattr(loaded, "hf_quantizer") and not hasattr(loaded.config, "quantization_config")


@pytest.mark.parametrize("way", ["pickle", "undeclared tie", "torch's prune", "variant"])
def test_checkpoints_as_people_save_them(way, tmp_path):
    model = by_its_zeros(packed_model("tied llama"))
    dense, options = st.densify(copy.deepcopy(model)), {}
    if way == "torch's prune":
        for name, layer in dense.model.layers.named_modules():
            if isinstance(layer, nn.Linear):
                mask = model.model.layers.get_submodule(name).weight.mask()
                layer.weight.data += ~mask
                torch.nn.utils.prune.custom_from_mask(layer, "weight", mask)
    options = {"variant": "fp32"} if way == "variant" else {}
    dense.save_pretrained(tmp_path, **options)
    if way in ("pickle", "undeclared tie"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(dense.state_dict(), tmp_path / "pytorch_model.bin")
    if way == "undeclared tie":
        edit_config(tmp_path, tie_word_embeddings=False)
        main(["pack", str(tmp_path), str(tmp_path := tmp_path / "packed")])
    assert_same_model(from_pretrained(tmp_path, **options), model)


def test_a_loaded_model_can_be_cast_copied_pickled_and_used_as_a_mask(tmp_path):
    save_pretrained(model := packed_model("mixtral"), tmp_path / "first")
    loaded = from_pretrained(tmp_path / "first").half().float()
    model.half().float()
    for other in (copy.deepcopy(loaded), through_a_file(loaded, weights_only=False)):
        other.save_pretrained(tmp_path / "second")
        assert_same_state(from_pretrained(tmp_path / "second"), model)
    save_pretrained(model := packed_model("llama"), tmp_path / "shards", max_shard_size="20kB")
    assert masks_of(st.sparsify(dense_model("llama"), tmp_path / "shards")) == masks_of(model)
    assert_same_state(st.load(dense_model("llama"), tmp_path / "shards"), model)


def test_a_save_replaces_the_model_and_keeps_the_other_files(tmp_path, monkeypatch):
    dense_model("llama").save_pretrained(tmp_path, max_shard_size="20kB")
    others = {"tokenizer.json": b"{}", "model.fp16.safetensors": b"x", "checkpoint-1/model.safetensors": b"y"}
    (tmp_path / "checkpoint-1").mkdir()
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)
    save_pretrained(packed_model("llama"), ".", max_shard_size="20kB")
    save_pretrained(model := packed_model("gpt2"), ".")
    own = {"config.json", "generation_config.json", "model.packed.safetensors"}
    assert files_in(tmp_path).keys() == own | others.keys() and others.items() <= files_in(tmp_path).items()
    assert_same_model(from_pretrained("."), model)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize(("owner", "step"), [(packed, "write"), (Path, "rename")])
def test_a_save_that_fails_at_any_point_leaves_the_old_folder(owner, step, error, tmp_path, monkeypatch):
    save_pretrained(packed_model("llama"), tmp_path, max_shard_size="20kB")
    before, new, real = files_in(tmp_path), packed_model("llama"), getattr(owner, step)
    for allowed in range(100):
        calls = iter(range(100))

        def failing(*args, calls=calls, allowed=allowed):
            if next(calls) == allowed:
                raise error("the disk is full")
            return real(*args)

        monkeypatch.setattr(owner, step, failing)
        try:
            save_pretrained(new, tmp_path, max_shard_size="20kB")
            break
        except error:
            assert files_in(tmp_path) == before and len(os.listdir(tmp_path)) == len(before)
    assert allowed > 2
    assert_same_model(from_pretrained(tmp_path), new)


def _saves_wrapped(rank, folder):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    for family in ("tied llama", "mixtral"):
        torch.manual_seed(0)
        model = packed_model(family)
        sharded, layered = copy.deepcopy(model), copy.deepcopy(model)
        for module in (*sharded.model.layers, sharded):
            st.distributed.fully_shard(module)
        layered.model.layers[0] = torch.compile(layered.model.layers[0])
        layered.model.layers[1] = checkpoint_wrapper(layered.model.layers[1])
        ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
        wrapped = {
            "plain": model,
            "ddp": ddp,
            "fsdp": sharded,
            "compiled": torch.compile(ddp),
            "layers": layered,
        }
        for name, each in wrapped.items():
            save_pretrained(each, folder / name, max_shard_size="20kB")
        dist.barrier()
        for name in wrapped:
            assert files_in(folder / name) == files_in(folder / "plain"), name
        dist.barrier()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the models are on the host")
def test_ddp_fsdp2_and_compiled_models_give_the_same_folder(tmp_path):
    run_ranks(_saves_wrapped, tmp_path)


@pytest.mark.parametrize("shard", ["50GB", "20kB"])
def test_a_dense_save_over_a_packed_folder_does_not_bring_the_old_model_back_in_silence(shard, tmp_path):
    save_pretrained(packed_model("llama"), tmp_path, max_shard_size=shard)
    (new := by_its_zeros(packed_model("llama"))).save_pretrained(tmp_path, max_shard_size=shard)
    for load in (from_pretrained, partial(st.load, dense_model("llama"))):
        with pytest.raises(ValueError, match="both packed and ordinary weights"):
            load(tmp_path)
    for path in tmp_path.glob("model.packed*"):
        path.unlink()
    assert_same_model(from_pretrained(tmp_path), new)


def test_what_cannot_be_saved_is_refused(tmp_path):
    import peft

    with pytest.raises(TypeError, match=r"not a Linear: use sparsetensor.save"):
        save_pretrained(nn.Linear(2, 2), tmp_path / "out")
    with pytest.raises(ValueError, match="merge_and_unload"):
        save_pretrained(peft.get_peft_model(packed_model("llama"), peft.LoraConfig()), tmp_path / "out")
    model = packed_model("llama")
    with pytest.raises(ValueError, match="unit"):
        save_pretrained(model, tmp_path / "out", max_shard_size="big")
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="a file has that name"):
        save_pretrained(model, tmp_path / "file")
    model.config.quantization_config = {"quant_method": "fp8"}
    with pytest.raises(ValueError, match="quantized"):
        save_pretrained(model, tmp_path / "out")
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("load", [from_pretrained, AutoModelForCausalLM.from_pretrained])
def test_a_damaged_or_newer_folder_is_refused(load, tmp_path):
    save_pretrained(packed_model("mixtral"), tmp_path, max_shard_size="20kB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
    with pytest.raises(ValueError, match="does not match its checksum"):
        load(tmp_path)
    shard.write_bytes(whole[:-9])
    with pytest.raises(ValueError, match="cut short"):
        load(tmp_path)
    shard.unlink()
    with pytest.raises(OSError, match=shard.name):
        load(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "sparsetensor", "version": 3})
    with pytest.raises(ValueError, match=r"format 3.*upgrade"):
        load(tmp_path)


def test_what_cannot_be_loaded_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        from_pretrained(tmp_path / "absent")
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match=r"PeftModel.from_pretrained"):
        from_pretrained(tmp_path)
    packed_model("llama").save_pretrained(tmp_path := tmp_path / "model")
    edit_config(tmp_path, architectures=None)
    with pytest.raises(ValueError, match="pass one"):
        from_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "gptq"})
    with pytest.raises(ValueError, match=r"quantized \(gptq\)"):
        from_pretrained(tmp_path, AutoModelForCausalLM)


@pytest.mark.parametrize("name", ["folder_v1/saved", "folder_v1/checkpoint", "folder_a1a6493", "folder_v2"])
def test_stored_folders_still_load(name):
    model, expected = (
        from_pretrained(FIXTURES / name),
        load_file(FIXTURES / "folder_v1" / "expected.safetensors"),
    )
    assert (
        model.generation_config.repetition_penalty == 1.25
        and model.lm_head.weight is model.model.embed_tokens.weight
    )
    for key, parameter in model.named_parameters():
        assert_equal(parameter, expected[key])
        assert parameter.dim() == 1 or torch.equal(parameter.mask(), expected[key] != 0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs two GPUs, and records what they would do")
@pytest.mark.parametrize("is_packed", [True, False])
def test_weights_go_packed_to_their_gpus_and_no_dense_size_is_reserved(is_packed, tmp_path, monkeypatch):
    model = by_its_zeros(packed_model("llama", density=0.1))
    (save_pretrained if is_packed else type(model).save_pretrained)(model, tmp_path)
    reserved, count = {}, transformers.modeling_utils.get_total_byte_count

    def warm_up(loading, devices, quantizer):
        reserved.update(count(loading, devices, quantizer))

    monkeypatch.setattr(transformers.modeling_utils, "caching_allocator_warmup", warm_up)
    monkeypatch.setattr(transformers.modeling_utils, "accelerate_dispatch", lambda *args: None)
    with recording_cuda():
        places = {"model": "cuda:0", "lm_head": "cuda:1"}
        loaded = from_pretrained(tmp_path, device_map=places, use_kernels=False)
        for name, weight in loaded.named_parameters():
            assert str(weight.device) == places[name.partition(".")[0]]
        assert_same_state(loaded.cpu(), model)
    assert reserved.keys() == set(places.values())
    assert sum(reserved.values()) <= st.summary(model).packed_bytes


@pytest.mark.slow
def test_a_private_name_that_has_moved_breaks_only_what_needs_it():
    run_python("""
        import pytest, transformers.modeling_utils
        del transformers.modeling_utils.remove_tied_weights_from_state_dict
        from sparsetensor.integrations.huggingface import PruningCallback, generate_calibration, parallelize
        with pytest.raises(ImportError, match=r"save_pretrained cannot be used.*remove_tied.*huggingface]"):
            from sparsetensor.integrations.huggingface import save_pretrained
    """)
