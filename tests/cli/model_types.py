"""Run `sparsetensor prune` on a tiny bfloat16 model of every causal language model type of transformers.

Each type must be pruned rightly, or be refused before any work starts.
`make check NAME=model-types` runs this.
"""

import argparse
import contextlib
import io
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import sparsetensor as st
from sparsetensor.cli import main as command
from sparsetensor.pruning.blockwise.entry import PruneOptions
from tests.cli.tiny_folders import EXPERTS, VOCABULARY, save_folder, tiny_model

IDS = torch.randint(3, 280, (2, 16), generator=torch.Generator().manual_seed(0))


def run_command(source, folder, *options):
    """Return the command's exit status, what it printed, and the model that it pruned in memory."""
    models, run, printed = [], PruneOptions.run, io.StringIO()

    def keeping(job, model, *rest):
        run(job, model, *rest)
        models.append(model)

    small = ["--sparsity", "0.5", "--rows", "4", "--context", "16", "--tune", "1", "--device", "cpu"]
    with (
        mock.patch.object(PruneOptions, "run", keeping),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("always", st.SparsityWarning)
        status = command(["prune", str(source), str(folder), *small, *options])
    return status, printed.getvalue(), models[0] if models else None


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS, use_cache=False).logits.float()


def assert_pruned_rightly(source, folder, pruned, printed):
    """Check the folder through stock transformers, against the source and the model that was pruned."""
    plain = folder.with_name(f"{folder.name}-plain")
    with contextlib.redirect_stdout(io.StringIO()):
        assert command(["unpack", str(folder), str(plain)]) == 0
    before, after = (load_file(one / "model.safetensors") for one in (source, plain))
    assert before.keys() == after.keys(), f"tensors differ: {sorted(before.keys() ^ after.keys())[:3]}"
    for name, tensor in after.items():
        is_pruned = tensor.dim() > 1 and 0.2 < (tensor == 0).float().mean() < 0.8
        assert is_pruned or torch.equal(tensor, before[name]), f"{name} has changed"
    saved = transformers.AutoConfig.from_pretrained(source).architectures
    assert transformers.AutoConfig.from_pretrained(plain).architectures == saved, "the class has changed"

    weights = {name: w for name, w in pruned.named_parameters() if isinstance(w, st.SparseTensor)}
    spared = [name for name, w in weights.items() if {EXPERTS, VOCABULARY} & {*w.shape[-2:]} and w.dim() == 2]
    assert not spared, f"a router, a head or an embedding is pruned: {spared[:3]}"
    assert all(abs(w.nnz / w.numel() - 0.5) < 0.02 for w in weights.values()), "a sparsity is wrong"
    stock, dense = (type(pruned).from_pretrained(one) for one in (plain, source))
    assert torch.equal(logits(stock), logits(st.densify(pruned))), "the folder computes something else"

    dense.train()(input_ids=IDS, use_cache=False).logits.float().square().sum().backward()
    used = {name: p for name, p in dense.named_parameters() if p.grad is not None and p.grad.any()}
    for names in re.findall(r"no batch reaches (.*), so those weights are left", printed):
        assert not used.keys() & {*re.findall("'(.*?)'", names)}, f"batches do reach {names}"
    in_blocks = [n for n, p in used.items() if sorted([1, *p.shape])[-2] > 8 and re.search(r"\.\d+\.", n)]
    share = sum(used[n].numel() for n in in_blocks if n in weights) / sum(used[n].numel() for n in in_blocks)
    assert share > 0.8 or "stay dense" in printed, f"only {share:.0%} of the blocks' matrices are pruned"


def outcome_of(kind):
    """Return "pruned", "refused", "not built" or "FAILED", and the reason."""
    with tempfile.TemporaryDirectory() as place:
        source, folder = Path(place, "dense"), Path(place, "packed")
        try:
            model = tiny_model(kind)
            type(model).from_pretrained(save_folder(model, source))
        except Exception as error:
            return "not built", repr(error)
        try:
            status, printed, pruned = run_command(source, folder)
            if status:
                return "FAILED" if folder.exists() else "refused", printed.splitlines()[-1]
            assert_pruned_rightly(source, folder, pruned, printed)
        except Exception as error:
            return "FAILED", repr(error)
        return "pruned", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    counts = Counter()
    for kind in parser.parse_args().types:
        outcome, reason = outcome_of(kind)
        counts[outcome] += 1
        print(f"{kind:28} {outcome:10} {reason[:200]}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return int("FAILED" in counts)


if __name__ == "__main__":
    sys.exit(main())
