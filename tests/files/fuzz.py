"""Give mutated files to every reader, under a cap on memory and time: `python -m tests.files.fuzz --help`.

A reader must refuse a file with an error of its own and change nothing, or read what the reference reads.
"""

import argparse
import collections
import contextlib
import enum
import faulthandler
import io
import os
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from functools import partial
from pathlib import Path
from random import Random

import safetensors.torch
import torch

import sparsetensor as st
from sparsetensor.cli import conversion, inspect
from sparsetensor.files import sources
from tests.deltas import fuzz as deltas
from tests.files import mutations, references
from tests.files.samples import TRIPWIRE, blank, write_samples

_EXTRA_MEMORY = 2**30
_CPU_SECONDS_A_FILE = 20
_OUTPUT = Path("out.safetensors")


class Mutation(enum.Enum):
    """What has happened to a file, which decides what a reader may make of it."""

    UNDER_CHECKSUMS = "damage to a zip file, which must read as it was or not at all"
    ONE_FIELD = "one changed field, with the checksums repaired"
    SEVERAL_FIELDS = "a change that may span fields, which no checksum need show"


def assert_equal(tensor, expected, name):
    """Check values and shapes, in the dtype of what was read."""
    pair = [t.detach().to_dense().to(tensor.dtype).to(torch.complex128) for t in (tensor, expected)]
    assert tensor.shape == expected.shape, f"wrong read of the shape of {name!r}"
    pair = [t.flatten() for t in pair]  # A mutated shape can have more dimensions than torch compares.
    torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True, msg=f"wrong read of {name!r}")


def run_command(command, path):
    options = {"key": None, "variant": None, "size_limit": None, "target": _OUTPUT, "force": True}
    module = inspect if command == "inspect" else conversion
    module.run(argparse.Namespace(command=command, source=path, **options))


def under_chosen_key(path, tensors):
    """Return the reference's tensors that lie under the key which our readers say they have read."""
    with sources.opened(sources.Source(path), limit_packed=False) as checkpoint:
        prefix = f"{checkpoint.key}." if checkpoint.key else ""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


# Each reader below returns a function that compares what it has read with the reference's tensors.


def read_by_unpack(path):
    run_command("unpack", path)
    return lambda expected: assert_written(safetensors.torch.load_file(_OUTPUT), path, expected)


def read_by_pack(path):
    run_command("inspect", path)
    run_command("pack", path)
    return lambda expected: assert_written(references.read(_OUTPUT), path, expected)


def assert_written(written, path, expected):
    expected = under_chosen_key(path, expected)
    assert written.keys() == expected.keys(), f"wrong read of the names {written.keys() ^ expected.keys()}"
    for name, tensor in written.items():
        assert tensor.dtype == expected[name].dtype, f"wrong read of the dtype of {name!r}"
        assert_equal(tensor, expected[name], name)


@contextlib.contextmanager
def unchanged_if_refused():
    model = blank()
    try:
        yield model
    except (ValueError, OSError):
        untouched = all(type(t) is torch.Tensor and (t == -7).all() for t in model.state_dict().values())
        assert untouched, "a refused file has changed the model"
        raise


def read_by_load(path):
    with unchanged_if_refused() as model:
        state = st.load(model, path).state_dict()

    def compare(expected):
        expected = under_chosen_key(path, expected)
        for name in state.keys() & expected.keys():
            assert_equal(state[name], expected[name], name)

    return compare


def read_by_sparsify(path):
    with unchanged_if_refused() as model:
        state = st.sparsify(model, path).state_dict()

    def compare(expected):
        for name in state.keys() & expected.keys():
            mask = expected[name].to(torch.complex128) != 0
            assert_equal(state[name], torch.where(mask, -7, 0).reshape(state[name].shape), name)

    return compare


def is_clear_refusal(error):
    """Return whether an error is the system's, or one that we raise on purpose and not for want of memory."""
    cause = error
    while cause is not None:
        if isinstance(cause, MemoryError) or "allocate memory" in str(cause):
            return False
        cause = cause.__context__
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = Path(last.filename).is_relative_to(Path(st.__file__).parent) and last.line.startswith("raise ")
    return isinstance(error, OSError) or (isinstance(error, ValueError) and is_ours)


def outcome_of(reader, path, original, mutation):
    """Run a reader on a mutated source, and return words for what it did. It raises if that is a fault."""
    try:
        compare = reader(path)
    except (ValueError, OSError) as error:
        if not is_clear_refusal(error):
            raise
        return "refused"
    masks = reader is read_by_sparsify
    try:
        expected = references.read(original if mutation is Mutation.UNDER_CHECKSUMS else path, masks=masks)
    except Exception:  # We pass over damage to what we do not need, and torch does not.
        try:
            compare(references.read(original, masks=masks))
        except AssertionError:
            if mutation is Mutation.ONE_FIELD:
                raise
            return "read, with no reference to compare"  # One change was valid, and another passed over.
        return "read as before the damage"
    compare(expected)
    return "read as the reference does"


def write_mutant(sample, random):
    """Write a sample with one of its files changed, and return the kind of the change."""
    files = dict(sample.files)
    indexes = [name for name in files if name.endswith(".json")]
    name, roll = random.choice([*files, *indexes * 4]), random.random()
    if roll < 0.25:
        mutation = Mutation.UNDER_CHECKSUMS if files[name].startswith(b"PK") else Mutation.SEVERAL_FIELDS
        files[name] = mutations.damage(files[name], random)
    else:
        mutation, instructions = (Mutation.SEVERAL_FIELDS, 3) if roll < 0.45 else (Mutation.ONE_FIELD, 1)
        files[name] = mutations.rewrite(name, files[name], random, instructions)
    for name, data in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).unlink(missing_ok=True)  # The last one may still be mapped.
        Path(name).write_bytes(data)
    return mutation


def fuzz(seed, cases):
    """Try mutated files in the current folder, and count the outcomes. A faulty read's file is kept."""
    os.mkdir("valid")
    with contextlib.chdir("valid"):
        samples = write_samples()
    readers, counts = {}, collections.Counter()
    for sample in samples:  # Every reader must read the valid files, which also compiles the kernels.
        is_mask, is_packed = sample.source.startswith("masks"), sample.source.startswith("packed")
        readers[sample.source] = [read_by_unpack, *([] if is_mask else [read_by_pack, read_by_load])]
        readers[sample.source] += [read_by_sparsify] if is_mask or is_packed else []
        for reader in readers[sample.source]:
            valid = Path("valid", sample.source)
            with silenced():
                assert outcome_of(reader, valid, valid, Mutation.ONE_FIELD) != "refused", sample.source
    published = deltas.write_chain()
    cap_memory()
    # This signal ends the process, even within a C loop. The file stays, and the stack is printed.
    restart_timer = partial(signal.setitimer, signal.ITIMER_PROF, _CPU_SECONDS_A_FILE)
    counts += deltas.fuzz(
        published, seed, cases // 4, is_clear_refusal=is_clear_refusal, restart_timer=restart_timer
    )
    for case in range(cases):
        random = Random(f"{seed} {case}")
        (sample,) = random.choices(samples, [4 if s.source.startswith("packed") else 1 for s in samples])
        mutation, path = write_mutant(sample, random), Path(sample.source)
        restart_timer()
        for reader in readers[sample.source]:
            try:
                with silenced():
                    counts[outcome_of(reader, path, "valid" / path, mutation)] += 1
                assert not os.path.exists(TRIPWIRE), "code from a file has run"
            except Exception:
                counts["faults"] += 1
                kept = Path.cwd() / f"fault-{case}-{path}"
                (shutil.copytree if path.is_dir() else shutil.copy)(path, kept)
                print(f"{reader.__name__} failed on {kept}:\n{traceback.format_exc(-4)}", flush=True)
                break
    signal.setitimer(signal.ITIMER_PROF, 0)
    return counts


@contextlib.contextmanager
def silenced():
    sink = io.TextIOWrapper(io.BytesIO(), "utf-8")  # Like a terminal, it refuses what it cannot encode.
    with contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
        yield


def cap_memory():
    if sys.platform == "linux":
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + _EXTRA_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.files.fuzz", description=__doc__)
    parser.add_argument(
        "--cases", type=int, default=20_000, help="how many files to try, and a quarter as many deltas"
    )
    parser.add_argument("--seed", type=int, default=Random().randrange(10**6), help="by default, a new one")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    folder = Path(tempfile.mkdtemp(prefix="fuzz-"))
    print(f"Trying {options.cases:,} files with seed {options.seed}, in {folder}", flush=True)
    with contextlib.chdir(folder):
        counts = fuzz(options.seed, options.cases)
    print(*(f"{count:>8,} {outcome}" for outcome, count in counts.most_common()), sep="\n")
    if not counts["faults"]:
        shutil.rmtree(folder)
    return counts


if __name__ == "__main__":
    sys.exit(main()["faults"] > 0)
