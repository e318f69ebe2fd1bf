"""`distill` in one process, against plain PyTorch."""

import copy
import itertools
import shutil
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import sparsetensor as st
from tests.processes import ROOT
from tests.reference import DEVICE, masks_of

pytest.importorskip("transformers")

from sparsetensor.distillation import loop, vocabulary
from tests.distillation.models import KINDS, VOCABULARY, assert_same_weights, batches_for, distill, pair

pytestmark = pytest.mark.filterwarnings("error::sparsetensor.SparsityWarning")


def outputs(model, batch):
    if isinstance(batch, dict):
        takes_labels = model.config.is_encoder_decoder
        given = {key: value.to(DEVICE) for key, value in batch.items() if key != "labels" or takes_labels}
        output = model.eval()(**given)
        return next(value for key, value in output.items() if key != "loss")
    return model.eval()(batch.to(DEVICE, next(model.parameters()).dtype))


def kl(ours, theirs):
    return (
        F.kl_div(ours.log_softmax(-1), theirs.log_softmax(-1), log_target=True, reduction="none")
        .sum(-1)
        .mean()
    )


def error(student, teacher, kind):
    (batch,) = batches_for(kind, 1, 64, seed=9)
    ours, theirs = (outputs(model, batch).detach().double() for model in (student, teacher))
    return (kl if ours.shape[-1] == VOCABULARY else F.mse_loss)(ours, theirs).item()


@pytest.mark.parametrize("kind", KINDS)
def test_it_brings_the_student_closer_and_changes_nothing_else(kind):
    student, teacher = pair(kind, torch.float32)
    start, original, before = copy.deepcopy(student), copy.deepcopy(teacher), error(student, teacher, kind)
    batches, random_state = batches_for(kind, 31, 16), torch.get_rng_state()
    assert distill(student.train(), teacher.train(), batches) is student
    assert student.training and teacher.training and torch.equal(torch.get_rng_state(), random_state)
    assert all(p.requires_grad and p.grad is None for p in (*student.parameters(), *teacher.parameters()))
    assert error(student, teacher, kind) < 0.85 * before and masks_of(student) == masks_of(start)
    assert_same_weights(teacher, original)
    assert all(map(torch.equal, student.buffers(), start.buffers()))


@pytest.mark.parametrize(
    ("kind", "selectors"), [("llama", {}), ("granite", {}), ("masked", {"include": "*"}), ("t5", {})]
)
def test_its_steps_equal_masked_dense_training_on_the_whole_logits(kind, selectors, monkeypatch):
    monkeypatch.setattr(vocabulary, "_LOGITS_AT_ONCE", 0)
    monkeypatch.setattr(vocabulary, "_FEWEST_TOKENS", 5)
    student, teacher = pair(kind, **selectors)
    reference, (batch,) = st.densify(copy.deepcopy(student)), batches_for(kind, 1)
    pairs = list(zip(student.parameters(), reference.parameters()))
    embeddings = {module.weight for module in student.modules() if isinstance(module, nn.Embedding)}
    trained = {q: p for p, q in pairs if isinstance(p, st.SparseTensor) or p not in embeddings}
    # A larger epsilon hides gradients that are only rounding errors, such as those of a key's bias.
    monkeypatch.setitem(loop._ADAMW, "eps", 1e-4)
    optimizer = torch.optim.Adam(trained, betas=(0.8, 0.99), eps=1e-4)
    for step in range(4):
        optimizer.zero_grad()
        kl(outputs(reference, batch), outputs(teacher, batch).detach()).backward()
        for dense, packed in trained.items():
            if isinstance(packed, st.SparseTensor):
                dense.grad *= packed.mask()
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 4)
        optimizer.step()
    distill(student, teacher, [batch] * 4, held_out=[batch], lr=0.01)
    assert_same_weights(student, reference, 1e-5)


@pytest.mark.parametrize("kind", ["llama", "encoder", "t5", "spans"])
def test_padding_does_not_count(kind):
    def padded(batch, extra, token):
        mask = torch.arange(6 + extra) < torch.tensor([[6], [3], [5], [4]])
        ids = F.pad(batch["input_ids"], (0, extra)).masked_fill(~mask, token)
        labels = F.pad(batch["labels"][:, :4], (0, extra + 2), value=-100)  # As long as the inputs.
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}

    students = []
    for extra, token in [(0, 0), (3, 7)]:
        student, teacher = pair(kind)
        batches = [padded(batch, extra, token) for batch in batches_for(kind, 5)]
        students.append(distill(student, teacher, batches, held_out=batches))
    torch.testing.assert_close(*(error(one, teacher, kind) for one in students), rtol=1e-3, atol=0)


def test_no_tensor_holds_the_logits_of_a_whole_batch(monkeypatch):
    class Largest(TorchDispatchMode):
        tokens = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,):
                self.tokens = max(self.tokens, result.shape[:-1].numel())
            return result

    monkeypatch.setattr(vocabulary, "_LOGITS_AT_ONCE", 0)
    batches = batches_for("llama", 3, 64)
    with Largest() as largest:
        distill(*pair("llama", exclude=["lm_head", nn.Embedding]), batches)
    assert largest.tokens == 64


def test_a_16_bit_student_learns_from_a_teacher_of_another_dtype_as_a_float32_one_does():
    errors = []
    for ours, theirs in [(torch.float32, torch.float16), (torch.bfloat16, torch.float32)]:
        student, teacher = pair("mlp", torch.float32)
        before = error(student.to(ours), teacher, "mlp")
        distill(student, copy.deepcopy(teacher).to(theirs), batches_for("mlp", 100), lr=1e-4)
        errors.append(before - error(student, teacher, "mlp"))
    assert errors[1] == pytest.approx(errors[0], rel=0.1)


def test_a_loss_replaces_the_default_and_may_have_any_minimum():
    students = []
    for offset in (0, -5):
        student, teacher = pair("mlp")
        start = copy.deepcopy(student)

        def first_output(ours, theirs, batch, offset=offset):
            assert batch.shape == (16, 16) and not theirs.requires_grad
            return F.mse_loss(ours[:, 0], theirs[:, 0]) + offset

        students.append(distill(student, teacher, batches_for("mlp"), loss=first_output))
    assert_same_weights(*students, 1e-9)
    assert (student[-1].bias != start[-1].bias).tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("start", "final", "stages"), [(0, 0.8, 3), (0.5, 0.7, 2), (0.5, 0.5, 0), (0, "2:4", 2)]
)
def test_the_sparsity_rises_in_stages(start, final, stages, monkeypatch):
    student, teacher = pair("mlp", sparsity=start, include="3")
    step, seen = loop.Distillation._step, []
    monkeypatch.setattr(loop.Distillation, "_step", lambda *a: (seen.append(student[3].weight.nnz), step(*a)))
    distill(student, teacher, batches_for("mlp", 61), sparsity=final, exclude="0")
    assert len(set(seen)) == max(1, stages) and seen == sorted(seen, reverse=True)
    assert (
        seen[len(seen) // 2]
        == seen[-1]
        == pytest.approx(1024 * (0.5 if final == "2:4" else 1 - final), abs=1)
    )
    assert type(student[0].weight) is type(student[5].weight) is nn.Parameter
    if final == "2:4":
        assert (student[3].weight.mask().view(-1, 4).sum(1) == 2).all()


def test_a_head_is_trained_if_the_run_prunes_it(monkeypatch):
    (student, teacher), step, seen = pair("llama", sparsity=0), loop.Distillation._step, []
    head = student.lm_head.weight
    monkeypatch.setattr(
        loop.Distillation, "_step", lambda *a: (seen.append(head.detach().values()), step(*a))
    )
    distill(student, teacher, batches_for("llama", 31, 16), sparsity=0.25, include=["*_proj", "lm_head"])
    assert not torch.equal(seen[0], seen[-1]) and head.nnz == 0.75 * head.numel()
    assert torch.equal(student.model.embed_tokens.weight, teacher.model.embed_tokens.weight)


def test_it_beats_prune_alone():
    (student, teacher), batches = pair("mlp", sparsity=0), batches_for("mlp", 200)
    pruned = st.prune(copy.deepcopy(student), 0.8, [x.double() for x in batches[:32]], progress=False)
    distill(student, teacher, batches, sparsity=0.8)
    assert error(student, teacher, "mlp") < 0.8 * error(pruned, teacher, "mlp")


def test_it_never_returns_a_worse_student():
    student, teacher = pair("mlp")
    start = copy.deepcopy(student)
    with pytest.warns(st.SparsityWarning, match="did not lower the held-out loss"):
        distill(student, teacher, batches_for("mlp"), lr=100)
    assert_same_weights(student, start)
    batches = batches_for("mlp")
    batches[3] = batches[3] * torch.nan
    distill(student, teacher, batches)
    assert error(student, teacher, "mlp") < error(start, teacher, "mlp")


def test_the_schedule_fits_the_minutes_and_progress_shows_the_held_out_loss(monkeypatch, capsys):
    clock, rates, step = itertools.count(), [], loop.OnValues._update
    monkeypatch.setattr(loop, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    monkeypatch.setattr(loop.OnValues, "_update", lambda o: (rates.append(o.param_groups[0]["lr"]), step(o)))
    st.distill(*pair("mlp"), batches_for("mlp", 5), minutes=1, lr=0.003)
    assert rates[-60:] == pytest.approx([0.003 * min(1, (n + 1) / 20) * (1 - n / 60) for n in range(60)])
    assert "step 60: held-out loss 0." in capsys.readouterr().err


def test_held_out_examples_of_a_shuffled_loader_are_never_trained_on():
    (student, teacher), seen = pair("mlp"), {True: set(), False: set()}
    student[0].register_forward_pre_hook(
        lambda _, x: seen[torch.is_grad_enabled()].update(x[0][:, 0].tolist())
    )
    distill(student, teacher, DataLoader(torch.cat(batches_for("mlp", 10)), 16, shuffle=True), epochs=3)
    assert (len(seen[True]), len(seen[False]), len(seen[True] | seen[False])) == (144, 16, 160)


def test_a_loader_with_its_own_generator_holds_out_in_one_pass_and_warns_in_the_next():
    def loader():
        return DataLoader(torch.cat(batches_for("mlp", 10)), 16, shuffle=True, generator=torch.Generator())

    distill(*pair("mlp"), loader())
    with pytest.warns(st.SparsityWarning, match="another order"):
        distill(*pair("mlp"), loader(), epochs=2)


def test_features_in_one_argument_have_their_padding_left_out():
    class TakesFeatures(nn.Sequential):
        def forward(self, features):
            return features | {"token_embeddings": super().forward(features["inputs"])}

    students, mask = [], (torch.arange(4) < 3).expand(4, 4)
    for padding in (0, 5):
        student, teacher = (TakesFeatures(*model) for model in pair("mlp"))
        inputs = [x.view(4, 4, 16).masked_fill(~mask[..., None], padding) for x in batches_for("mlp")]
        students.append(distill(student, teacher, [({"inputs": x, "attention_mask": mask},) for x in inputs]))
    assert_same_weights(*students, 1e-9)


def test_a_new_lora_adapter_trains():
    peft = pytest.importorskip("peft")
    student, teacher = pair("llama", torch.float32)
    student = peft.get_peft_model(student, peft.LoraConfig(target_modules="all-linear"))
    before = error(student, teacher, "llama")
    assert error(distill(student, teacher, batches_for("llama", 31, 16)), teacher, "llama") < 0.9 * before


def test_dense_parameters_train_inside_autocast():
    student, teacher = pair("mlp", torch.float32, include="0")
    other, before = copy.deepcopy(student), error(student, teacher, "mlp")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        distill(student, teacher, batches_for("mlp"))
    gains = [
        before - error(one, teacher, "mlp") for one in (student, distill(other, teacher, batches_for("mlp")))
    ]
    assert gains[0] == pytest.approx(gains[1], rel=0.03)


def press_ctrl_c(monkeypatch, at):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores the signal.
    step, count = loop.Distillation._step, itertools.count(1)

    def pressing(*arguments):
        if next(count) == at:
            signal.raise_signal(signal.SIGINT)
        step(*arguments)

    monkeypatch.setattr(loop.Distillation, "_step", pressing)


@pytest.mark.parametrize(("at", "is_same_student"), [(2, False), (9, True), (33, False), (33, True)])
def test_after_ctrl_c_it_continues_exactly(at, is_same_student, monkeypatch, tmp_path):
    def run(student, **options):
        loader = DataLoader(torch.cat(batches_for("mlp", 25)), 16, shuffle=True)
        return distill(
            student,
            teacher,
            loader,
            sparsity=0.7,
            epochs=2,
            held_out=batches_for("mlp", 2, seed=1),
            **options,
        )

    start, teacher = pair("mlp", torch.bfloat16, sparsity=0)
    unbroken, student = run(copy.deepcopy(start)), copy.deepcopy(start)
    press_ctrl_c(monkeypatch, at)
    with pytest.raises(KeyboardInterrupt):
        run(student, checkpoint=tmp_path / "run.pt")
    assert torch.load(tmp_path / "run.pt")["position"]["step"] == at
    student = student if is_same_student else start
    for _ in range(2):  # A finished run returns its result at once.
        assert_same_weights(run(student, checkpoint=tmp_path / "run.pt"), unbroken)
    assert masks_of(student) == masks_of(unbroken)


def test_a_stored_checkpoint_of_version_1_continues(tmp_path, capsys):
    """The fixture was interrupted at step 9. `inputs.pt` has its arguments, and the unbroken run's result."""
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "distill_v1", tmp_path / "stored")
    stored, (student, teacher) = torch.load(folder / "inputs.pt"), pair("mlp")
    student.load_state_dict(stored["student"])
    teacher.load_state_dict(stored["teacher"])
    st.distill(student, teacher, stored["batches"], checkpoint=folder / "run.pt")
    assert "continuing from step 9" in capsys.readouterr().err
    found = {name: p.detach().to_dense().cpu() for name, p in student.named_parameters()}
    torch.testing.assert_close(found, stored["result"], rtol=0, atol=1e-6)


def test_a_checkpoint_of_another_run_or_any_other_file_is_refused_and_kept(tmp_path):
    (student, teacher), batches, path = pair("mlp"), batches_for("mlp"), tmp_path / "run.pt"
    distill(copy.deepcopy(student), teacher, batches, checkpoint=path)
    stored, arguments = path.read_bytes(), {"student": student, "teacher": teacher, "batches": batches}
    other, other_teacher = (pair("mlp", sparsity=0.6)[0] for _ in range(2))
    for change, words in [
        ({"student": other}, "student"),
        ({"teacher": other_teacher}, "teacher"),
        ({"batches": batches[::-1]}, "data"),
        ({"epochs": 2, "lr": 0.1}, "epochs and lr"),
    ]:
        with pytest.raises(ValueError, match=f"differs in its {words}\\."):
            distill(**arguments | change, checkpoint=path)
    torch.save(student.state_dict(), tmp_path / "model.pt")
    torch.save(torch.load(path) | {"version": 2}, tmp_path / "newer.pt")
    (tmp_path / "cut.pt").write_bytes(stored[:500])
    (tmp_path / "text.pt").write_text("some notes")
    for name, words in {
        "model": "not a checkpoint",
        "newer": "upgrade",
        "cut": "damaged",
        "text": "not a",
    }.items():
        with pytest.raises(ValueError, match=words):
            distill(**arguments, checkpoint=tmp_path / f"{name}.pt")
    with pytest.raises(FileNotFoundError, match="its folder does not exist"):
        distill(**arguments, checkpoint=tmp_path / "no" / "run.pt")
    assert path.read_bytes() == stored
    assert_same_weights(student, pair("mlp")[0])


def test_bad_arguments_are_refused_before_anything_changes():
    (student, teacher), batches = pair("mlp"), batches_for("mlp")
    arguments = {"student": student, "teacher": teacher, "batches": batches}
    for change, words in [
        ({"teacher": student}, "share parameters"),
        ({"student": teacher, "teacher": student}, "the first argument"),
        ({"student": copy.deepcopy(student).half()}, "float16"),
        ({"student": copy.deepcopy(student).requires_grad_(False)}, "nothing to train"),
        ({"teacher": teacher[:-1]}, r"shapes \[\(16, 4\)\].*\[\(16, 32\)\]"),
        ({"batches": batches[:1]}, "at least two batches"),
        ({"batches": []}, "empty"),
        ({"batches": batches[0]}, "must be a list or a loader"),
        ({"batches": [(x, x) for x in batches]}, "If one is the labels"),
        ({"batches": ["some", "text"]}, "Tokenize text first"),
        ({"batches": [x * torch.inf for x in batches]}, "not finite"),
        ({"sparsity": 0.2}, "cannot lower it"),
        ({"sparsity": 70}, "fraction from 0 to 1"),
        ({"sparsity": "2:3"}, "not a multiple of 3"),
        ({"held_out": 4}, "held_out must be a list"),
        ({"exclude": "0"}, "need a sparsity"),
        ({"minutes": 0}, "minutes must be a positive number"),
        ({"epochs": "2"}, "epochs must be a positive number"),
        ({"loss": "mse"}, "loss must be a function"),
        ({"loss": nn.MSELoss()}, "loss must be a function"),
        ({"loss": lambda ours, theirs, batch: ours - theirs}, "one number"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            distill(**arguments | change)
    assert_same_weights(student, pair("mlp")[0])
