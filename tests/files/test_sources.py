"""Checkpoints as people save them, through `pack`, `unpack`, `inspect` and `load`."""

import argparse
import collections
import enum
import json
import os
import pickle
import re
import tarfile
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

import sparsetensor as st
from sparsetensor.cli import main
from sparsetensor.files import pickles
from tests.files.test_packed import indices, write_by_hand
from tests.reference import assert_same_state


def blank():
    return nn.Sequential(nn.Linear(10, 12), nn.BatchNorm1d(12))


def pruned(seed=0):
    torch.manual_seed(seed)
    model = blank()
    return st.sparsify(model, st.pruning.magnitude(model, 0.8))


def weights(seed=0):
    return collections.OrderedDict((name, t.to_dense()) for name, t in pruned(seed).state_dict().items())


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flags(choice):
    return [word for name, value in choice.items() for word in (f"--{name}", value)]


def assert_read(source, seed=0, **choice):
    """Check that all four readers find the pruned model in the source."""
    assert_same_state(st.load(blank(), source, **choice), pruned(seed))
    assert main(["inspect", source, *flags(choice)]) == 0
    assert main(["pack", source, "packed.safetensors", "--force", *flags(choice)]) == 0
    assert_same_state(st.load(blank(), "packed.safetensors"), pruned(seed))
    assert main(["unpack", source, "dense.safetensors", "--force", *flags(choice)]) == 0
    dense = safetensors.torch.load_file("dense.safetensors")
    torch.testing.assert_close(dense, dict(weights(seed)), rtol=0, atol=0)


@pytest.fixture
def assert_refused(capsys):
    def check(source, message, **choice):
        """Check that all four readers refuse the source, and that nothing changes."""
        model, before = pruned(5), set(Path().iterdir())
        with pytest.raises(ValueError, match=message) as refusal:
            st.load(model, source, **choice)
        assert_same_state(model, pruned(5))
        for command, *target in (["inspect"], ["pack", "out.safetensors"], ["unpack", "out.safetensors"]):
            assert main([command, source, *target, *flags(choice)]) == 1
            assert str(refusal.value) in capsys.readouterr().err
        assert set(Path().iterdir()) == before

    return check


def dump(stored, path, protocol=None):
    Path(path).write_bytes(pickle.dumps(stored, protocol))


def dump_arrays(stored, path, protocol):
    dump({name: np.array(t.numpy(), order="F") for name, t in stored.items()}, path, protocol)


def save_compressed(stored, path, change=bytes):
    torch.save(stored, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, change(data))


def save_without_checksums(stored, path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(stored, path)


save_legacy = partial(torch.save, _use_new_zipfile_serialization=False)
WRITERS = {
    "model.pth.tar": torch.save,
    "model.pkl": torch.save,
    "checkpoint_1000": torch.save,
    "misnamed.safetensors": torch.save,
    "legacy.pth.tar": save_legacy,
    "legacy4.pt": partial(save_legacy, pickle_protocol=4),
    "compressed.pt": save_compressed,
    "unchecked.pt": save_without_checksums,
    "csr.pt": lambda stored, path: torch.save(
        stored | {"0.weight": stored["0.weight"].to_sparse_csr()}, path
    ),
    "ordinary.safetensors": safetensors.torch.save_file,
    "arrays.npz": lambda stored, path: np.savez(path, **{name: t.numpy() for name, t in stored.items()}),
    **{f"protocol{n}.pt": partial(torch.save, pickle_protocol=n) for n in (1, 3, 4, 5)},
    **{f"dumped{n}.pkl": partial(dump, protocol=n) for n in (0, 2, 4)},
    **{f"arrays{n}.pkl": partial(dump_arrays, protocol=n) for n in (2, 4, 5)},
}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("name", WRITERS)
def test_any_name_and_any_protocol_is_read(name):
    WRITERS[name](weights(), name)
    assert_read(name)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("save", [torch.save, save_legacy, dump])
def test_each_kind_of_tensor_reads_as_it_was_saved(save):
    base = torch.arange(24.0).view(4, 6)
    (marked := base.clone()).note = "an attribute"
    complex_ = torch.complex(base, base + 1)
    stored = {"part": base[1:, ::2].t(), "expanded": base[0].expand(3, 6), "scalar": base[2, 3]}
    stored |= {"empty": base[:0].clone(), "parameter": nn.Parameter(base), "marked": marked}
    stored |= {"conjugate": complex_.conj(), "negated": complex_.clone().conj().imag}
    stored |= {"coo": base.to_sparse(), "csr": base.to_sparse_csr(), "packed": pruned()[0].weight}
    for dtype in (torch.bfloat16, torch.half, torch.double, torch.bool, torch.int8, torch.uint16):
        stored[str(dtype)] = base.to(dtype)
    save(stored, "file")
    read = pickles.read_pickle(Path("file"))
    assert read.keys() == stored.keys() and read["packed"].nnz == stored["packed"].nnz
    for name, tensor in stored.items():
        assert read[name].dtype == tensor.dtype and torch.equal(read[name].to_dense(), tensor.to_dense()), (
            name
        )


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_loaded_model_does_not_depend_on_its_file(is_packed, device):
    torch.save(pruned().state_dict() if is_packed else weights(), "model.pt")
    model = st.load(blank().to(device), "model.pt")
    with open("model.pt", "r+b") as file:
        file.write(bytes(os.path.getsize("model.pt")))
    assert_same_state(model, pruned())


def test_load_joins_the_pairs_of_pytorchs_pruning():
    model = blank()
    model.load_state_dict(weights() | {"0.weight": weights()["0.weight"] + ~pruned()[0].weight.mask()})
    prune.custom_from_mask(model[0], "weight", pruned()[0].weight.mask())
    torch.save({"model": model.state_dict()}, "model.pt")
    assert_read("model.pt")


class Settings(dict):
    pass


class Mode(enum.Enum):
    TRAIN = 1


class Payload:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


class Outer:
    class Nested:
        """Below protocol 4, a pickle finds this class by calling `getattr`."""


def training_state():
    model = blank()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 10)).sum().backward()
    optimizer.step()
    settings = Settings(root=Path("data"), mode=Mode.TRAIN, act=nn.functional.relu, seen={1, 2})
    settings.update(itself=settings, recent=collections.deque([1]), table={(1, 2): frozenset("a")})
    return {
        "optimizer_states": [optimizer.state_dict()],
        "hyper_parameters": settings,
        "args": argparse.Namespace(lr=0.1, out=Path("runs")),
        "criterion": nn.CrossEntropyLoss(torch.ones(3)),
        "nested": Outer.Nested(),
        "best": np.float64(0.5),
        "classes": np.array(["cat", "dog"]),
        "random": [np.random.get_state(), torch.get_rng_state()],
        "callbacks": {"pruner": {"scores": {"0.weight": torch.rand(12, 10)}}},
        "masks": {"0.weight": torch.ones(12, 10, dtype=torch.bool)},
    }


@pytest.mark.parametrize("save", [torch.save, partial(save_legacy, pickle_protocol=4)])
@pytest.mark.parametrize(
    ("key", "wrap"),
    [
        ("model", lambda state: {"model": state}),
        ("model", lambda state: {"model": state, "ema": None, "best": np.float32(1), "loss": torch.ones(())}),
        ("state_dict", lambda state: {"state_dict": state, **training_state()}),
        ("0", lambda state: (state, torch.optim.SGD(blank().parameters()).state_dict(), 3)),
        ("run.net", lambda state: {"run": Settings(net=state, step=3)}),
    ],
)
def test_the_only_model_is_found_among_other_things(key, wrap, save, capsys):
    save(wrap(weights()), "last.ckpt")
    assert_read("last.ckpt")
    assert f"reading only {key!r}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "others"),
    [
        ("ema", lambda state: {"ema": state}),
        ("ema.module", lambda state: {"ema": {"module": state, "updates": 3}, "optimizer": {}}),
        ("teachers.0", lambda state: {"teachers": [state]}),
    ],
)
def test_several_models_are_named_and_one_can_be_chosen(key, others, assert_refused):
    torch.save({"model": weights(), **others(weights(1))}, "both.pt")
    assert_refused("both.pt", f"several models, under 'model', '{key}'.*--key.*key=")
    assert_refused(
        "both.pt", f"no state dict under 'best': its models are under 'model', '{key}'", key="best"
    )
    assert_read("both.pt", key="model")
    assert_read("both.pt", seed=1, key=key)


@pytest.mark.parametrize("save", [torch.save, save_legacy, dump])
def test_no_code_is_run(save, assert_refused):
    payloads = [Payload(os.mkdir, "ran"), Payload(exec, "open('ran', 'w')"), Payload(open, "ran", "w")]
    payloads.append(Payload(torch.storage._load_from_bytes, pickle.dumps(payloads[0])))
    with torch.serialization.safe_globals([open]):  # What the user trusts elsewhere is not run either.
        save({"model": weights(), "extras": payloads}, "beside.pt")
        assert_read("beside.pt")
        save({**weights(), "extra": payloads[0]}, "within.pt")
        assert_refused("within.pt", r"'extra' needs \w+\.mkdir, and unpickling that could run code")
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_cannot_be_read_gives_its_true_cause(assert_refused):
    torch.save(blank(), "whole.pt")
    assert_refused("whole.pt", r"Sequential.*state_dict\(\)")
    torch.save({"model": blank(), "ema": weights()}, "mixed.pt")
    assert_refused("mixed.pt", "several models")
    torch.save({"module": {"0.weight": torch.empty(0)}, "param_shapes": [{"0.weight": (12, 10)}]}, "zero.pt")
    assert_refused("zero.pt", "zero_to_fp32")
    torch.save(torch.ones(2), "tensor.pt")
    assert_refused("tensor.pt", "it holds a Tensor, and no dict of tensors")
    torch.jit.trace(nn.Linear(2, 2), torch.ones(2)).save("script.pt")
    assert_refused("script.pt", "TorchScript")
    with tarfile.open("real.pth.tar", "w") as archive:
        archive.add("whole.pt")
    assert_refused("real.pth.tar", "extract the checkpoint")
    Path("pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused("pointer.safetensors", "git lfs pull")
    safetensors.torch.save_file(weights(), "one.safetensors")
    assert_refused("one.safetensors", "leave the key out", key="ema")
    assert_refused("one.safetensors", "only a folder has variants", variant="fp16")


def test_damage_that_would_read_as_other_weights_is_refused(assert_refused):
    torch.save(weights(), "model.pt")
    data, bias = Path("model.pt").read_bytes(), weights()["0.bias"].numpy().tobytes()
    Path("model.pt").write_bytes(data.replace(bias, bias[::-1]))
    assert_refused("model.pt", "does not match its checksum")
    save_compressed(weights(), "shifted.pt", lambda data: b"\0" + data if data == bias else data)
    assert_refused("shifted.pt", "not of its declared length")
    viewed = pruned()[0].weight.detach().view(torch.uint8)
    torch.save(weights() | {"0.weight": viewed}, "viewed.pt")
    assert_refused("viewed.pt", "dtype is not that of its values")
    st.save(pruned(), "lost.safetensors")
    Path("lost.safetensors").write_bytes(
        Path("lost.safetensors").read_bytes().replace(b"sparset", b"sparse_")
    )
    assert_refused("lost.safetensors", "damaged")


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"FloatStorage", b"QInt32Storage"),
        lambda data: data.replace(b"torch._utils", b"torch._other"),
        # The second tensor's function becomes a BUILD, which takes its name and leaves the first tensor.
        lambda data: re.sub(rb"(?s)(0\.biasq.)h.", rb"\1b", data, count=1),
        # All is lost from within one tensor's arguments to within the next one's.
        lambda data: re.sub(rb"(?s)\x89h(.)\)Rq.tq.Rq.X.{4}1\.weight.*?\x89", b"\x89\x89\x89", data, count=1),
        lambda data: data.replace(b"0.biasq", b"0.bia\0\x80"),
    ],
    ids=["dtype", "function", "name", "arguments", "protocol"],
)
def test_a_pickle_that_torch_would_not_read_so_is_refused(change, assert_refused):
    save_compressed(weights(), "model.pt", change)
    assert_refused("model.pt", "damaged|could run code")


def test_text_is_an_arrays_data_only_where_python_2_stored_it(assert_refused):
    array = np.array([1, 2, 3], np.float32)
    text = array.tobytes().decode("latin-1")

    class FromPython2:
        def __reduce__(self):
            function, arguments, (*state, _) = array.__reduce__()
            return function, arguments, (*state, text)

    dump({"bias": FromPython2()}, "old.pkl", protocol=2)
    assert main(["unpack", "old.pkl", "old.safetensors"]) == 0
    assert safetensors.torch.load_file("old.safetensors")["bias"].tolist() == [1, 2, 3]
    function, (_, *layout) = array.__reduce_ex__(5)
    dump({"bias": Payload(function, text, *layout)}, "damaged.pkl")
    assert_refused("damaged.pkl", "an array has no data")


def test_a_legacy_file_whose_last_length_is_damaged_is_refused(assert_refused):
    save_legacy({"0.bias": torch.ones(12)}, "model.pt")
    data = bytearray(Path("model.pt").read_bytes())
    data[-4 * 12 - 1] = 1  # This is the highest byte of the length before the values.
    Path("model.pt").write_bytes(data)
    assert_refused("model.pt", "not of its declared length")


def test_a_tensor_that_is_given_a_state_is_refused(assert_refused):
    class WithState:
        def __reduce__(self):
            return *torch.ones(2).__reduce_ex__(2), "a name that damage has swallowed"

    dump(weights() | {"extra": WithState()}, "model.pkl")
    assert_refused("model.pkl", "a tensor is malformed")


def test_damage_that_would_lose_a_mask_is_refused():
    masks = {"0.weight": np.eye(12, 10, dtype=bool), "1.weight": np.ones(12, dtype=bool)}
    np.savez("masks.npz", **masks)
    data = bytearray(Path("masks.npz").read_bytes())
    Path("empty.npz").write_bytes(data[:-14] + bytes(8) + data[-6:])  # The list's count and size are zero.
    data[data.index(b"PK\1\2") + 32] = 200  # This is the length of the first entry's comment.
    Path("masks.npz").write_bytes(data)
    dump(masks | {"1.weight": Payload(collections.OrderedDict, 1, 2, 3)}, "masks.pkl")
    for path in ("masks.npz", "empty.npz", "masks.pkl"):
        with pytest.raises(ValueError, match="damaged"):
            st.sparsify(blank(), path)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_a_quantized_tensor_is_named_among_the_weights_and_passed_over_beside_them(assert_refused):
    quantized = torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8)
    torch.save({"model": weights(), "scale": 1, "extra": {"q": quantized, "a": 1, "b": 2}}, "beside.pt")
    assert_read("beside.pt", key="model")
    torch.save(weights() | {"q": quantized}, "within.pt")
    assert_refused("within.pt", "'q' needs .*qtensor")


def write_folder(variant="", seed=0, *, sharded=False):
    """Write weights into the folder "in" under the names that `save_pretrained` gives them."""
    Path("in").mkdir(exist_ok=True)
    infix, state = f".{variant}" if variant else "", weights(seed)
    if not sharded:
        return safetensors.torch.save_file(state, f"in/model{infix}.safetensors")
    shards = {name: f"model{infix}-0000{int(name[0]) + 1}-of-00002.safetensors" for name in state}
    for shard in set(shards.values()):
        safetensors.torch.save_file(
            {name: state[name] for name in state if shards[name] == shard}, f"in/{shard}"
        )
    Path(f"in/model.safetensors.index{infix}.json").write_text(json.dumps({"weight_map": shards}))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_folders_variants(sharded, assert_refused):
    write_folder("fp16", sharded=sharded)
    assert_read("in")
    write_folder("non_ema", seed=1, sharded=sharded)
    assert_refused("in", "variants 'fp16', 'non_ema'.*--variant.*variant=")
    assert_refused("in", "no variant 'bf16'", variant="bf16")
    write_folder(seed=2, sharded=sharded)
    assert_read("in", seed=2)
    assert_read("in", seed=1, variant="non_ema")


@pytest.mark.parametrize("target", ["out", "in/out"])
def test_all_of_a_folder_is_carried_over_or_named(target, capsys):
    write_folder(sharded=True)
    carried = ["config.json", "model_head.safetensors", "2_Dense/model.safetensors", "a/b/c.txt", ".hidden"]
    left = ["pytorch_model.bin", "model.fp16.safetensors", "tf_model.h5"]
    for name in [*carried, *left, ".git/HEAD"]:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_text(name)
    Path("in/3_Normalize").mkdir()
    Path("in/linked.json").symlink_to("config.json")
    Path("in/loop").symlink_to(".")
    Path("in/broken").symlink_to("absent")
    assert main(["pack", "in", target]) == 0
    named = {line.split("'")[1] for line in capsys.readouterr().err.splitlines()}
    assert named == {*left, ".git", "loop", "broken"}
    assert main(["unpack", target, "back"]) == 0 and not capsys.readouterr().err
    files = {str(path.relative_to("back")) for path in Path("back").rglob("*") if path.is_file()}
    assert files == {*carried, "linked.json", "model.safetensors"} and Path("back/3_Normalize").is_dir()
    assert all(Path("back", name).read_text() == name for name in carried)
    assert main(["pack", "back", "one.safetensors"]) == 0
    assert "left out '2_Dense': the target is one file" in capsys.readouterr().err
    assert_read("back")


def test_an_empty_target_folder_is_filled_and_not_replaced(monkeypatch):
    write_folder()
    Path("out").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("out")  # Neither the working directory nor a mount point can be replaced.
        assert main(["pack", "../in", "."]) == 0
        assert os.listdir() == ["model.packed.safetensors"]
    assert_read("out")


def test_an_index_must_be_true(assert_refused):
    write_folder(sharded=True)
    index = Path("in/model.safetensors.index.json")
    shards = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": shards | {"2.weight": shards["0.weight"]}}))
    assert_refused("in", "its index names '2.weight', which no shard holds")
    index.write_text(json.dumps({"weight_map": {}}))
    assert_refused("in", "names no shard")
    torch.save(dict.fromkeys(["first", "0.bias"], torch.ones(12)), "in/more.bin")
    index.write_text(json.dumps({"weight_map": shards | {"first": "more.bin"}}))
    assert_refused("in", "'0.bias' is in another shard too")


@pytest.mark.parametrize("name", ["a\ud800", "__metadata__"])
@pytest.mark.parametrize("is_tie", [False, True])
def test_a_name_that_no_file_can_hold_is_refused(name, is_tie, capsys):
    state = weights()
    torch.save(state | {name: state["0.bias"] if is_tie else torch.ones(2)}, "model.pt")
    for command in ("pack", "unpack"):
        assert main([command, "model.pt", "out.safetensors"]) == 1
        assert f"cannot hold the name {name!r}" in capsys.readouterr().err
    model = pruned()
    model.register_buffer(name, model[1].running_var if is_tie else torch.ones(2))
    with pytest.raises(ValueError, match="cannot hold the name"):
        st.save(model, "out.safetensors")
    assert os.listdir() == ["model.pt"]


def many_ties():
    write_by_hand("source", indices(1, 5), shape=[4000, 4000], ties={f"t{i}": "weight" for i in range(12)})


def many_shards():
    Path("source").mkdir()
    for name in "ab":
        torch.save({name: torch.ones(1).expand(4000, 4000)}, f"source/{name}.bin")
    Path("source/pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "a.bin", "b": "b.bin"}}')


def many_names():
    torch.save(dict.fromkeys("ab", torch.ones(1).expand(4000, 4000)), "source")


@pytest.mark.parametrize("write", [many_ties, many_shards, many_names])
def test_the_size_limit_counts_all_that_is_unpacked(write, capsys):
    write()
    for command, *target in (["inspect"], ["pack", "out.safetensors"], ["unpack", "out.safetensors"]):
        assert main([command, "source", *target]) == 1 and "--size-limit" in capsys.readouterr().err
    assert os.listdir() == ["source"]


@pytest.mark.parametrize("write", [many_ties, many_shards, many_names])
def test_the_size_limit_can_be_raised(write):
    write()
    assert main(["inspect", "source", "--size-limit", "1GiB"]) == 0


@pytest.mark.parametrize(("size", "status"), [("0.7kB", 1), ("7e2", 1), ("1KiB", 0), ("80GB", 0)])
def test_the_size_limit_is_understood_as_typed(size, status):
    torch.save(weights(), "model.pt")
    assert sum(tensor.nbytes for tensor in weights().values()) == 728
    assert main(["unpack", "model.pt", "out.safetensors", "--size-limit", size]) == status
    assert os.path.exists("out.safetensors") == (status == 0)


def test_dicts_that_hold_each_other_many_times_end_quickly(assert_refused):
    nested = {}
    for _ in range(60):
        nested = {"a": nested, "b": nested}
    torch.save(nested, "nested.pt")
    assert_refused("nested.pt", "not a state dict")
    with pytest.raises(st.MaskError, match="repeat each other"):
        st.sparsify(blank(), "nested.pt")
