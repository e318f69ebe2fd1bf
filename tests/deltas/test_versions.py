"""Which files a publisher writes and removes, and which of them a subscriber reads."""

import functools
import http.server
import shutil
import sys
import threading

import pytest
import torch
from torch import nn

import sparsetensor as st
from sparsetensor.files import container
from tests.deltas.models import build, names_in, nudge, snapshot
from tests.processes import ROOT, peak_increase, run_ranks


def publish(model, publisher, times):
    """Change and publish the model several times, and return each version's snapshot."""
    states = {}
    for _ in range(times):
        nudge(model)
        states[publisher.publish()] = snapshot(model)
    return states


def test_full_copies_recur_and_versions_before_the_kept_ones_go(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    publish(model := build(), st.deltas.Publisher(model, tmp_path, full_every=3), 8)
    kept = ["4.delta", "4.full", "5.delta", "6.delta", "7.delta", "7.full", "8.delta", "notes.txt"]
    assert names_in(tmp_path) == kept


def test_a_full_copy_comes_sooner_if_the_deltas_outweigh_it(tmp_path):
    publisher = st.deltas.Publisher(model := nn.Linear(8, 8), tmp_path, keep=1)
    for _ in range(6):
        nudge(model, 1), publisher.publish()
    assert names_in(tmp_path) == ["5.delta", "5.full", "6.delta"]


def test_a_later_publisher_leaves_a_kept_history_alone(tmp_path):
    publish(model := build(), st.deltas.Publisher(model, tmp_path, full_every=1, keep=None), 3)
    publish(model, publisher := st.deltas.Publisher(model, tmp_path, full_every=1), 1)
    assert "1.full" in names_in(tmp_path)
    (tmp_path / "keep-all-versions").unlink()
    publish(model, publisher, 1)
    assert names_in(tmp_path)[0] == "4.delta"


def test_any_kept_version_can_be_reached_from_any_other(tmp_path):
    states = publish(model := build(), st.deltas.Publisher(model, tmp_path, full_every=3, keep=None), 7)
    subscriber = st.deltas.Subscriber(worker := build(), tmp_path)
    assert (subscriber.version, subscriber.newest()) == (None, 7)
    for version in (2, 6, 6, 1, 7, 5):
        assert subscriber.update(version) == subscriber.version == version
        assert snapshot(worker) == states[version]


def test_a_current_worker_needs_no_full_copy_and_a_late_one_takes_the_last(tmp_path):
    publisher = st.deltas.Publisher(model := build(), tmp_path, full_every=2, keep=1)
    current, behind = (st.deltas.Subscriber(build(), tmp_path) for _ in range(2))
    publish(model, publisher, 1), behind.update(), publish(model, publisher, 3), current.update()
    states = publish(model, publisher, 1)
    assert behind.update() == 5 and snapshot(behind._model) == states[5]
    (tmp_path / "00000005.full.safetensors").unlink()
    assert current.update() == 5 and snapshot(current._model) == states[5]


def test_a_restarted_publisher_continues_with_a_delta(tmp_path):
    publish(model := build(), st.deltas.Publisher(model, tmp_path), 2)
    (subscriber := st.deltas.Subscriber(worker := build(), tmp_path)).update()
    states = publish(model, st.deltas.Publisher(model, tmp_path), 1)
    assert names_in(tmp_path) == ["1.full", "2.delta", "3.delta"]
    assert subscriber.update() == 3 and snapshot(worker) == states[3]


def test_a_delta_holds_a_patch_or_the_whole_tensor_or_nothing(tmp_path):
    (publisher := st.deltas.Publisher(model := build(), tmp_path)).publish()
    model["embed"].weight.data[3, 4] += 1
    model["other"].weight.data[:7] += 1
    publisher.publish()
    with container.opened(tmp_path / "00000002.delta.safetensors") as file:
        assert file.specs.keys() == {"embed.weight:patch", "other.weight"}


@pytest.mark.parametrize("is_packed", [False, True])
def test_an_update_keeps_each_tensors_memory_and_tells_autograd(is_packed, tmp_path):
    model = nn.Linear(30, 20)
    if is_packed:
        st.sparsify(model, st.pruning.magnitude(model, 0.5))
    (publisher := st.deltas.Publisher(model, tmp_path)).publish()
    (subscriber := st.deltas.Subscriber(worker := nn.Linear(30, 20), tmp_path)).update()
    memory = worker.weight._packed.values if is_packed else worker.weight.detach()
    for fraction in (0.1, 1):
        before, loss = memory.clone(), worker(torch.ones(30, requires_grad=True)).sum()
        nudge(model, fraction), publisher.publish(), subscriber.update()
        assert snapshot(worker) == snapshot(model) and not torch.equal(memory, before)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_wider_compiled_worker_under_inference_mode_follows(tmp_path):
    publisher = st.deltas.Publisher(model := build(), tmp_path, torch.bfloat16)
    with torch.inference_mode():
        publisher.publish()
        subscriber = st.deltas.Subscriber(torch.compile(worker := build()), tmp_path)
        subscriber.update()
    nudge(model), publisher.publish(), subscriber.update()
    assert snapshot(worker) == snapshot(model.bfloat16().float())


def test_a_full_copy_is_an_ordinary_checkpoint(tmp_path):
    st.sparsify(model := build(), {"other.weight": torch.rand(12, 20) < 0.3})
    st.deltas.Publisher(model, tmp_path).publish()
    assert snapshot(st.load(build(), tmp_path / "00000001.full.safetensors")) == snapshot(model)


def test_a_url_works_on_both_sides(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    states = publish(model := build(), st.deltas.Publisher(model, url, full_every=2, keep=1), 4)
    subscriber = st.deltas.Subscriber(worker := build(), url)
    assert subscriber.update(3) == 3 and subscriber.update() == 4 and snapshot(worker) == states[4]
    with pytest.raises(FileNotFoundError, match="from version 3 to version 4"):
        subscriber.update(2)


def test_a_worker_follows_a_folder_over_http(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        subscriber = st.deltas.Subscriber(worker := build(), f"http://127.0.0.1:{server.server_port}/run")
        assert subscriber.newest() is None
        publisher = st.deltas.Publisher(model := build(), tmp_path / "run")
        for version in (1, 2):
            assert publish(model, publisher, 1) == {subscriber.update(): snapshot(worker)}
            assert subscriber.update() == version
        server.shutdown()


def test_the_first_format_still_reads(tmp_path):
    """In the fixture, entry n of each weight is n / 8, and each later version changes one thing."""
    shutil.copytree(ROOT / "tests/fixtures/deltas_v1", tmp_path, dirs_exist_ok=True)
    worker = nn.Sequential(*(nn.Linear(6, 4, bias=False, dtype=torch.bfloat16) for _ in range(3)))
    worker[2].weight = worker[0].weight
    subscriber, (first, second) = st.deltas.Subscriber(worker, tmp_path), torch.arange(24).repeat(2, 1) / 8
    second[::2] = 0

    def reaches(version):
        subscriber.update(version)
        return [layer.weight.to_dense().flatten().tolist() for layer in worker[:2]] == [
            first.tolist(),
            second.tolist(),
        ]

    assert reaches(1) and worker[1].weight.nnz == 12
    first[5], second[23] = -1, 3
    assert reaches(2)
    second[:12] = 0
    assert reaches(3) and worker[1].weight.nnz == 6


def measure_peaks(rank, folder):
    model, worker = (nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24))) for _ in range(2))
    size = 24 * 2**22
    st.deltas.Publisher(tiny := nn.Linear(2, 2), folder / "warm").publish()
    st.deltas.Subscriber(tiny, folder / "warm").update()
    publisher, subscriber = (
        st.deltas.Publisher(model, folder, torch.bfloat16),
        st.deltas.Subscriber(worker, folder),
    )
    assert 0.45 * size < peak_increase(publisher.publish) < 0.65 * size
    assert peak_increase(subscriber.update) < 0.2 * size
    nudge(model, 0.01)
    assert peak_increase(publisher.publish) < 0.2 * size and peak_increase(subscriber.update) < 0.2 * size


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of memory")
def test_the_publisher_keeps_one_copy_and_the_subscriber_none(tmp_path):
    run_ranks(measure_peaks, tmp_path, world=1)
