"""Whatever goes wrong raises a clear error, and leaves the model and the chain as they were."""

import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import peft
import pytest
import torch
from torch import nn

import sparsetensor as st
from sparsetensor.files import container
from tests.deltas.models import build, names_in, nudge, snapshot

DELTA = "00000003.delta.safetensors"


class Run:
    """Three published versions, and a worker that holds the first."""

    def __init__(self, folder, **options):
        self.model, self.worker, self.folder = build(), build(), folder
        self.publisher = st.deltas.Publisher(self.model, folder, **options)
        self.subscriber = st.deltas.Subscriber(self.worker, folder)
        self.publisher.publish(), self.subscriber.update()
        for _ in range(2):
            nudge(self.model, 0.2), self.publisher.publish()

    def refuses(self, error, words):
        before = snapshot(self.worker)
        for attempt in (self.subscriber.update, lambda: next(self.subscriber.changes(3))):
            with pytest.raises(error, match=words):
                attempt()
        assert snapshot(self.worker) == before and self.subscriber.version == 1


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data[:-5], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data.replace(b"other.weight", b"other.weighs"), "not a tensor of this model"),
        (lambda data: data.replace(b'version\\": 1', b'version\\": 2'), "upgrade sparsetensor"),
        (lambda data: data.replace(b"sparsetensor.deltas", b"sparsetensor.deltoz"), "no Publisher wrote it"),
    ],
)
def test_a_damaged_delta_is_refused(run, change, words):
    edit(run.folder / DELTA, change)
    run.refuses(ValueError, words)
    assert run.subscriber.update(2) == 2


def test_a_missing_delta_is_refused_until_the_publisher_adds_a_full_copy(run):
    (run.folder / "00000002.delta.safetensors").unlink()
    run.refuses(FileNotFoundError, "version 3 cannot be read")
    assert run.publisher.publish() == run.subscriber.update() == 4
    assert snapshot(run.worker) == snapshot(run.model)


def test_a_foreign_or_misnamed_delta_is_refused(run, tmp_path):
    shutil.copy(Run(tmp_path / "other").folder / DELTA, run.folder)
    run.refuses(ValueError, "a delta from other weights than version 2")
    shutil.copy(run.folder / "00000002.delta.safetensors", run.folder / DELTA)
    run.refuses(ValueError, "its name does not match")


def test_a_worker_that_has_changed_is_refused(run):
    run.worker["norm"].running_var[0] += 1
    before = snapshot(run.worker)
    with pytest.raises(ValueError, match="something else has changed the model"):
        run.subscriber.update()
    assert snapshot(run.worker) == before
    assert run.subscriber.update() == 3 and snapshot(run.worker) == snapshot(run.model)


def test_a_new_run_in_the_same_folder_is_noticed_at_the_same_number(run):
    run.subscriber.update()
    shutil.rmtree(run.folder)
    again = Run(run.folder)
    assert run.subscriber.update() == 3 and snapshot(run.worker) == snapshot(again.model)


def test_a_new_worker_gets_past_a_damaged_full_copy(tmp_path):
    run, subscriber = Run(tmp_path, full_every=2), st.deltas.Subscriber(worker := build(), tmp_path)
    edit(tmp_path / "00000003.full.safetensors", lambda data: data[:-5])
    with pytest.raises(ValueError, match="cut short"):
        subscriber.update()
    assert subscriber.update() == 3 and snapshot(worker) == snapshot(run.model)


@pytest.mark.parametrize(
    ("view", "words"),
    [(torch.t, "overlap"), (lambda w: w[1:], "overlap"), (lambda w: w[0].clone().expand(3, -1), "expanded")],
)
def test_tensors_that_cannot_change_one_by_one_are_refused(view, words, tmp_path):
    (model := nn.Linear(8, 6)).register_buffer("view", view(model.weight.detach()))
    st.deltas.Publisher(model, tmp_path).publish()
    with pytest.raises(ValueError, match=words):
        st.deltas.Subscriber(model, tmp_path).update()


@pytest.mark.parametrize("errors", [1, 2, 3])
def test_after_errors_a_worker_takes_the_next_full_copy(errors, tmp_path):
    run = Run(tmp_path, full_every=2)
    edit(tmp_path / DELTA, lambda data: data[:-5])
    (tmp_path / "00000003.full.safetensors").unlink()
    for _ in range(errors):
        with pytest.raises(ValueError, match="cut short"):
            run.subscriber.update()
    assert run.publisher.publish() == run.subscriber.update() == 4
    assert snapshot(run.worker) == snapshot(run.model)


def test_a_merged_adapter_is_refused_on_both_sides(tmp_path):
    model = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8)), peft.LoraConfig(target_modules=["0"]))
    (publisher := st.deltas.Publisher(model, tmp_path)).publish()
    model.merge_adapter()
    for call in (publisher.publish, st.deltas.Subscriber(model, tmp_path).update):
        with pytest.raises(ValueError, match="unmerge_adapter"):
            call()


def test_changes_that_are_read_after_the_update_raise(run):
    changes = run.subscriber.changes(3)
    run.subscriber.update(3)
    with pytest.raises(RuntimeError, match="read them first"):
        next(changes)


def test_a_weight_that_cannot_become_packed_changes_nothing(run):
    st.sparsify(run.model, {"other.weight": torch.rand(12, 20) < 0.5}), run.publisher.publish()
    before, view = snapshot(run.worker), run.worker["other"].weight[0]
    with pytest.raises(RuntimeError, match="still held"):
        run.subscriber.update()
    assert snapshot(run.worker) == before and run.subscriber.version == 1
    del view
    assert run.subscriber.update() == 4


MISFITS = {
    "float16 of shape": lambda model: model.half(),
    "missing in the model": lambda model: model.pop("other"),
    "missing in the files": lambda model: model.register_buffer("more", torch.ones(1)),
    "tied to 'embed.weight' in the files": lambda model: setattr(
        model["head"], "weight", nn.Parameter(torch.ones(30, 8))
    ),
    r"shape \(8,\) in the model": lambda model: setattr(model, "flags", model.flags[1:]),
}


@pytest.mark.filterwarnings("ignore:publishing a full copy")
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_another_model_cannot_take_over_a_broken_chain(run, harm):
    harm(run.folder / "00000002.delta.safetensors")
    with pytest.raises(ValueError, match="do not fit the model"):
        st.deltas.Publisher(nn.Linear(2, 2), run.folder).publish()


@pytest.mark.parametrize("words", MISFITS)
def test_another_model_neither_reads_nor_overwrites_the_versions(run, words):
    MISFITS[words](other := build())
    before = snapshot(other), names_in(run.folder)
    with pytest.raises(ValueError, match=words):
        st.deltas.Subscriber(other, run.folder).update()
    with pytest.raises(ValueError, match=words):
        st.deltas.Publisher(other, run.folder, full_every=1, keep=1).publish()
    assert (snapshot(other), names_in(run.folder)) == before


def test_a_second_publisher_is_noticed(run):
    st.deltas.Publisher(run.model, run.folder).publish()
    with pytest.raises(RuntimeError, match="another publisher has written version 4"):
        run.publisher.publish()


def test_a_publisher_that_restarts_on_a_damaged_chain_mends_it(run):
    edit(run.folder / DELTA, lambda data: data[:-5])
    with pytest.warns(st.SparsityWarning, match="publishing a full copy"):
        assert st.deltas.Publisher(run.model, run.folder).publish() == 4
    assert run.subscriber.update() == 4 and snapshot(run.worker) == snapshot(run.model)


def test_a_failed_write_can_be_repeated(run, monkeypatch):
    nudge(run.model)
    with monkeypatch.context() as full_disk, pytest.raises(OSError, match="no room"):
        full_disk.setattr(container.shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(1, 0, 1))
        run.publisher.publish()
    assert run.publisher.publish() == run.subscriber.update() == 4
    assert snapshot(run.worker) == snapshot(run.model)


def test_an_empty_path_and_bad_arguments_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing has been published"):
        st.deltas.Subscriber(build(), tmp_path / "typo").update()
    for options in (
        {"dtype": torch.int8},
        {"dtype": "bfloat16"},
        {"full_every": 0},
        {"full_every": 201},
        {"keep": 0},
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            st.deltas.Publisher(build(), tmp_path, **options)
    assert not list(tmp_path.iterdir())
    (file := tmp_path / "file").touch()
    for call in (st.deltas.Publisher(build(), file).publish, st.deltas.Subscriber(build(), file).newest):
        with pytest.raises(NotADirectoryError, match="is a file"):
            call()


def counted_model(version=0):
    """Return a model whose weights follow from a version's number, and change a little with each."""
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
    for weight in model.parameters():
        weight.data.zero_().view(-1)[::50] = version
    return model


def publish_for_ever(folder, started):
    torch.set_num_threads(1)
    publisher = st.deltas.Publisher(model := counted_model(), folder, full_every=3, keep=1)
    version = st.deltas.Subscriber(model, folder).newest() or 0
    while True:
        model.load_state_dict(counted_model(version + 1).state_dict())
        version = publisher.publish()
        started.set()


def update_for_ever(folder, started):
    torch.set_num_threads(1)
    subscriber = st.deltas.Subscriber(counted_model(), folder)
    while True:
        try:
            subscriber.update()
        except FileNotFoundError:  # Nothing is there yet, or the publisher has just removed a file.
            continue
        started.set()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_killing_either_side_at_any_moment_leaves_a_chain(tmp_path):
    multiprocessing.set_forkserver_preload(["sparsetensor", "pytest", "fsspec", "tests.deltas.models"])
    context, moments, reached = multiprocessing.get_context("forkserver"), random.Random(0), 0
    for _ in range(int(os.environ.get("KILLS", "10"))):
        sides = {target: context.Event() for target in (publish_for_ever, update_for_ever)}
        processes = [
            context.Process(target=target, args=(tmp_path, up), daemon=True) for target, up in sides.items()
        ]
        for process in processes:
            process.start()
        assert all(started.wait(60) for started in sides.values())
        for process in moments.sample(processes, 2):
            time.sleep(moments.random() * 0.03)
            process.kill(), process.join()
            assert process.exitcode == -signal.SIGKILL
        version = st.deltas.Subscriber(worker := counted_model(), tmp_path).update()
        assert version > reached and all(
            map(torch.equal, worker.parameters(), counted_model(version).parameters())
        )
        reached = version
    st.deltas.Publisher(worker, tmp_path).publish()
    assert not list(tmp_path.glob(".*"))
