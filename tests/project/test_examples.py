"""The trainers' examples run as they stand. Those for a pretrained model get a tiny one."""

import importlib.util
import os
import re
import runpy
import subprocess
import sys

import pytest
import torch
from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

import sparsetensor as st
from examples.wide_products import widen_slow_products
from sparsetensor.integrations.huggingface import from_pretrained, save_pretrained
from tests.processes import ROOT, launch
from tests.reference import masks_of

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def pretrained(tmp_path):
    config = GPT2Config(
        vocab_size=384, n_positions=128, n_embd=64, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
    )
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    ByT5Tokenizer().save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


def losses(output):
    return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]


def share_of_dense(output):
    packed, dense = re.search(r"(\S+) bytes per parameter \(dense: (\S+)\)", output).groups()
    return float(packed) / float(dense)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["with_trainer.py", "with_lightning.py"])
def test_trainer_and_lightning_end_packed(name, run, tmp_path):
    output = run(name, tmp_path)
    assert share_of_dense(output) < 0.3 and "optimizer state" in output


def test_accelerate_resumes(run, tmp_path):
    first, second = (run("with_accelerate.py", tmp_path) for _ in range(2))
    assert losses(second)[0] < 0.7 * losses(first)[0] and share_of_dense(second) < 0.3


def test_peft_learns(run, pretrained):
    output = run("with_peft.py", pretrained)
    assert losses(output)[-1] < losses(output)[0] - 0.1 and " 40.0% " in output


@pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="it needs a torchvision that imports")
def test_timm_learns(run):
    output = run("with_timm.py")
    assert int(output.split()[-1].rstrip("%")) >= 90 and share_of_dense(output) < 0.25


def test_a_pretrained_model_is_packed_and_generates(run, pretrained):
    output = run("generate_pruned.py", "--model", pretrained, "--tokens", 3, "--prompt", "Größe")
    pruned, _, speed = ([float(x) for x in line.split()[-3:]] for line in output.splitlines()[-3:])
    assert "packed: Größe" in output and 0.56 <= pruned[2] <= 0.65 and min(speed) > 0


def test_generating_past_the_context_is_refused_at_once(run, pretrained, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("generate_pruned.py", "--model", pretrained, "--tokens", 128)
    assert "takes at most 128" in capsys.readouterr().err


@pytest.mark.slow
def test_the_headline_example_agrees_with_prune(pretrained, tmp_path):
    options = ["--model", pretrained, "--steps", "10", "--save", tmp_path / "out.safetensors"]
    command = [sys.executable, EXAMPLES / "finetune_distilgpt2.py", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    _, pruned, tuned, state, _, _ = (
        [float(x) for x in line.split()[-3:]] for line in done.stdout.splitlines()[-6:]
    )
    assert tuned[1] == pytest.approx(tuned[0], rel=1e-3) and max(tuned) < 0.9 * min(pruned)
    assert state[1] == pytest.approx(state[2], abs=0.02) and state[1] < 0.2 * state[0]
    assert (
        st.load(GPT2LMHeadModel.from_pretrained(pretrained), tmp_path / "out.safetensors").lm_head.weight.nnz
        == 4915
    )


@pytest.mark.slow
def test_two_stages_learn_and_write_a_folder_that_generates(tmp_path):
    config = GPT2Config(vocab_size=384, n_embd=32, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=1)
    start = GPT2LMHeadModel(config)
    save_pretrained(st.sparsify(start, st.pruning.magnitude(start, 0.5)), tmp_path / "start")
    ByT5Tokenizer().save_pretrained(tmp_path / "start")
    folders = tmp_path / "start", tmp_path / "end"
    done = launch("mpi", 2, EXAMPLES / "finetune_stages.py", *folders, "--context", "32", "--steps", "30")
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", done.stdout).groups())
    assert after < 0.9 * before and masks_of(from_pretrained(tmp_path / "end")) == masks_of(start)


@pytest.mark.slow
def test_a_worker_follows_its_trainer_by_deltas(pretrained):
    command = [sys.executable, EXAMPLES / "sync_weights.py", "--model", pretrained, "--steps", "2", "--here"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^\d, \w+", done.stdout, re.M) == ["1, full", "2, delta", "3, delta"]


def test_widened_products_equal_torchs_own(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False})
    layer, x = torch.nn.Linear(24, 16).bfloat16(), torch.randn(2, 20, 24).bfloat16().requires_grad_()

    def results():
        out = layer(x)
        return out, *torch.autograd.grad(
            out, [x, layer.weight, layer.bias], torch.ones_like(out).cumsum(1) / 20
        )

    expected = results()
    assert "forward" in vars(widen_slow_products(layer))
    torch.testing.assert_close(results(), expected, atol=0.01, rtol=0.02)


@pytest.mark.slow
def test_the_round_trip_learns_stays_packed_and_loads_what_it_merged(pretrained, tmp_path):
    options = ["--model", pretrained, "--rows", "4", "--steps", "20", "--context", "32", "--out", tmp_path]
    command, offline = [sys.executable, EXAMPLES / "round_trip.py", *options], {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | offline)
    assert done.returncode == 0, done.stderr
    pruned, full, merged, loaded = (
        [float(x) for x in line.split()[-8:]] for line in done.stdout.splitlines()[-4:]
    )
    assert max(full[1], merged[1]) < 0.98 * pruned[1] and loaded[:4] == merged[:4]
    start, *others = (from_pretrained(tmp_path / "packed" / name) for name in ("start", "full", "lora"))
    assert all(masks_of(other) == masks_of(start) for other in others) and len(masks_of(start)) == 4


def pretrain(folder, ranks, *options):
    options = ["--steps", "20", "--save-every", "10", "--context", "16", *options]
    done = launch("torch", ranks, EXAMPLES / "pretrain.py", folder, *options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "method"), [("ddp", "set"), ("fsdp", "gradual"), ("tensor", "set"), ("pipeline", "gradual")]
)
def test_pretraining_in_each_mode_equals_one_process(mode, method, tmp_path):
    alone = pretrain(tmp_path / "alone", 1, "--method", method)
    output = pretrain(tmp_path / mode, 2, "--mode", mode, "--method", method)
    validation = [re.findall(r"validation (\S+),", one) for one in (output, alone)]
    assert list(map(float, validation[0])) == pytest.approx(list(map(float, validation[1])), abs=0.01)
    assert float(validation[0][-1]) < 4 and output.count("sparsity 80.0%") >= 5
    packed = [
        p for p in from_pretrained(tmp_path / mode / "model").parameters() if isinstance(p, st.SparseTensor)
    ]
    assert sum(p.nnz for p in packed) == pytest.approx(0.2 * sum(p.numel() for p in packed), rel=1e-3)
    assert "starting after step 20" in pretrain(tmp_path / mode, 1, "--mode", mode, "--method", method)
    changed = launch(
        "torch", 1, EXAMPLES / "pretrain.py", tmp_path / mode, "--mode", mode, "--method", "rigl"
    )
    assert changed.returncode and f"has --method {method}: pass that" in changed.stderr
