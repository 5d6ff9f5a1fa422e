"""The import rules of docs/architecture.md."""

import ast
import graphlib
from pathlib import Path

import deeptrackjax

PACKAGE = Path(deeptrackjax.__file__).parent
LAYERS = [["core"], ["io"], ["trackers", "postprocess"], ["tracking"], ["evaluation", "pretraining"]]
LAYERS.append(["cli", "autoencoder", "losses", "optim", "particles"])
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in PACKAGE.rglob("*.py")
    if not path.stem.startswith("__")
}


def list_imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


IMPORTS = {name: set(list_imports(tree)) for name, tree in MODULES.items()}


def test_packages_import_only_lower_layers():
    pairs = {
        (name.split(".")[1], imported.split(".")[1])
        for name in MODULES
        for imported in IMPORTS[name] & MODULES.keys()
    }
    assert ("tracking", "core") in pairs
    assert [(a, b) for a, b in pairs if a != b and LEVELS[a] <= LEVELS[b]] == []


def test_modules_have_no_import_cycle():
    graph = {name: IMPORTS[name] & MODULES.keys() for name in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_package_imports_neither_experiments_nor_baselines():
    roots = {imported.partition(".")[0] for imports in IMPORTS.values() for imported in imports}
    assert "jax" in roots and not roots & {"experiments", "cv2", "torch", "transformers"}
