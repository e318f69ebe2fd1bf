"""Write a release's fixtures. Run this once for each release, in a checkout of that release:

    PYTHONPATH=.:LATER/tests/project python -m released LATER/tests/fixtures/COMMIT

LATER is the checkout that gets them. Add their digests to its tests/fixtures/SHA256SUMS.
"""

import json
import sys
from pathlib import Path

import torch

import sparsetensor as st

from . import names, pickles

folder = Path(sys.argv[1])
folder.mkdir()  # It raises if the folder exists, because a fixture is never written again.
print(f"writing what {st.__file__} gives")
(folder / "names.json").write_text(json.dumps(names.describe_api(), indent=1) + "\n")
(folder / "command.json").write_text(json.dumps(names.describe_command(), indent=1) + "\n")
for name, case in pickles.CASES.items():
    torch.manual_seed(0)
    path = folder / f"{name}.pt"
    torch.save(case.make(), path)
    torch.save(case.use(torch.load(path, weights_only=False)), folder / f"{name}.expected.pt")
    print(name, *sorted(pickles.paths_named_in(path)), sep="\n    ")
