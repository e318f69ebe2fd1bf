"""Give a subscriber mutated files of a chain. `tests.files.fuzz` runs this, under its caps."""

import collections
import os
import traceback
from pathlib import Path
from random import Random

import safetensors.torch
import torch
import zstandard

import sparsetensor as st
from sparsetensor.files import container, packed
from sparsetensor.files.contents import contents_of
from tests.deltas.models import build, nudge, snapshot
from tests.files import mutations


def write_chain():
    """Publish a full copy, a delta of patches and a delta with a new mask. Return each version's snapshot."""
    torch.manual_seed(0)
    publisher, states = st.deltas.Publisher(model := build(device="cpu"), "chain"), {}
    for version in (1, 2, 3):
        if version != 2:
            st.sparsify(model, {"other.weight": torch.rand(12, 20) < 1 / (1 + version)})
        nudge(model, 0.2)
        states[publisher.publish()] = snapshot(model)
    return states


def change_a_patch(path, random):
    """Change what a patch decompresses to, or the size that it claims, and repair the file's checksums."""
    tensors = safetensors.torch.load(path.read_bytes())
    name = random.choice([name for name in tensors if name.endswith(":patch")])
    planes = zstandard.decompress(tensors[name].numpy().tobytes())
    frame = random.choice(
        [
            zstandard.compress(mutations.damage(planes, random)),
            zstandard.compress(planes * random.choice([0, 2, 1000])),
            zstandard.ZstdCompressor(write_content_size=False).compress(planes),
            b"\x28\xb5\x2f\xfd\xe0" + (8 << random.randrange(60)).to_bytes(8, "little") + planes,
        ]
    )
    with container.opened(path) as file:
        contents = packed.contents_in(file, path)
        contents.entries.update(contents_of({name: torch.tensor(list(frame), dtype=torch.uint8)}).entries)
        packed.write(
            path, contents, more_metadata={k: v for k, v in file.metadata.items() if k != "sparsetensor"}
        )


def fuzz(states, seed, cases, *, is_clear_refusal, restart_timer):
    """Count the outcomes. An update must raise and change nothing, or give exactly what was published."""
    counts, paths = collections.Counter(), sorted(Path("chain").iterdir())
    for case in range(cases):
        random = Random(f"deltas {seed} {case}")
        subscriber = st.deltas.Subscriber(worker := build(device="cpu"), "chain")
        number = random.randrange(3)
        if number and random.random() < 0.7:
            subscriber.update(random.randint(1, number))
        path, before, roll = paths[number], snapshot(worker), random.random()
        valid = path.read_bytes()
        if roll < 0.3 and number:
            change_a_patch(path, random)
        else:
            path.write_bytes(
                mutations.damage(valid, random)
                if roll < 0.55
                else mutations.rewrite(path.name, valid, random)
            )
        restart_timer()
        try:
            try:
                subscriber.update()
            except (ValueError, OSError) as error:
                assert is_clear_refusal(error) and snapshot(worker) == before
                counts["deltas refused"] += 1
            else:
                assert snapshot(worker) == states[3]
                counts["deltas read as before the damage"] += 1
        except Exception:
            counts["faults"] += 1
            os.replace(path, kept := Path.cwd() / f"fault-{case}-{path.name}")
            print(f"a subscriber failed on {kept}:\n{traceback.format_exc(-4)}", flush=True)
        path.write_bytes(valid)
    return counts
