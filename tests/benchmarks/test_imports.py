"""No benchmark imports a name that another has since lost. Most of them are too slow for CI to run."""

import ast
import importlib.util

from tests.processes import ROOT


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.alias):
            yield getattr(node, "asname", None) or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def test_every_name_that_one_benchmark_imports_from_another_exists():
    paths = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in ROOT.glob("benchmarks/**/*.py")}
    trees = {module: ast.parse(path.read_text(encoding="utf-8")) for module, path in paths.items()}
    missing = []
    for module, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level and node.module:
                source = importlib.util.resolve_name(
                    "." * node.level + node.module, module.rpartition(".")[0]
                )
                if source in trees:
                    missing += [
                        (module, n.name) for n in node.names if n.name not in defined_names(trees[source])
                    ]
    assert trees and not missing
