"""The page, the script and the notebook on the four parts run as written, and each block has its effect."""

import ast
import re
import subprocess
import sys

import jax
import nbclient
import nbformat
import numpy as np
import pytest

from deeptrackjax import autoencoder
from deeptrackjax.core import boxes
from tests.helpers import ROOT

SCRIPT_PATH, NOTEBOOK_PATH = (ROOT / "examples" / f"four_parts.{suffix}" for suffix in ("py", "ipynb"))
FULL_SIZE, SMALL_SIZE = "scenes=12, frames=20", "scenes=5, frames=4"


def read_blocks(name):
    return re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(encoding="utf-8"), re.DOTALL)


IMPORT_BLOCK, ADAM, LIKELIHOOD, PENALTY, NETWORK, *TRACKER_BLOCKS = read_blocks("docs/four-parts.md")
share_compilation_cache = pytest.mark.xdist_group("four_parts")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_block(block):
    exec(block, namespace := {})
    return namespace


def compute_last_iou(box, namespace):
    return boxes.overlap(box, namespace["scene"].ground_truth[-1])


def list_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("block", [ADAM, LIKELIHOOD, PENALTY, NETWORK], ids=range(4))
def test_replacement_is_under_15_lines_with_only_documented_names(block):
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert block.count("\n") < 15 and not re.search(r"\b_+[a-z]", block)
    assert all(f"## `{module}`" in reference for module in re.findall(r"from (deeptrackjax\S*)", block))


def test_adam_block_tracks_and_carries_moments():
    namespace = run_block(ADAM)
    moments = jax.tree.leaves(namespace["state"].model.optimizer_state)
    assert any(leaf.dtype == np.float32 and leaf.any() for leaf in moments)
    assert compute_last_iou(namespace["estimate"].box, namespace) > 0.7


def test_likelihood_block_tracks_unless_inverted():
    namespace, inverted = run_block(LIKELIHOOD), run_block(LIKELIHOOD.replace("=5.0", "=-5.0"))
    assert compute_last_iou(namespace["estimate"].box, namespace) > 0.7
    assert compute_last_iou(inverted["estimate"].box, inverted) < 0.5


def test_penalty_block_shrinks_the_jacobian():
    def compute_squared_norm(block):
        x, layers = run_block(block)["x"], autoencoder.load_encoder("contractive.safetensors")
        return (jax.jacobian(autoencoder.encode, 1)(layers, x[0]) ** 2).sum()

    unpenalized = PENALTY.replace("penalty=contractive", "sparsity_weight=0")
    assert compute_squared_norm(PENALTY) < compute_squared_norm(unpenalized) / 2


def test_network_block_finds_the_moved_target():
    namespace = run_block(NETWORK)
    assert compute_last_iou(namespace["box"], namespace) > 0.9
    assert compute_last_iou(namespace["scene"].ground_truth[0], namespace) < 0.7


def test_readme_block_scores_the_target_highest():
    namespace = run_block(read_blocks("README.md")[0])
    best_pose = namespace["poses"][namespace["scores"].argmax()]
    np.testing.assert_allclose(best_pose, namespace["pose"], atol=0.5)


def test_page_and_notebook_have_the_tracker_of_the_script():
    def dump_definitions(*sources):
        statements = ast.parse("\n".join(sources)).body
        return {ast.unparse(node) for node in statements if isinstance(node, ast.FunctionDef | ast.Assign)}

    expected = dump_definitions(SCRIPT_PATH.read_text(encoding="utf-8").partition("def main")[0])
    cells = list_code_cells(nbformat.read(NOTEBOOK_PATH, 4))
    assert expected and expected <= dump_definitions(*TRACKER_BLOCKS)
    assert expected <= dump_definitions(*(cell.source for cell in cells))


@share_compilation_cache
def test_script_tracks_and_reports_an_interval():
    script = SCRIPT_PATH.read_text(encoding="utf-8").replace(FULL_SIZE, "scenes=5, frames=12")
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    auc, change, low, high = map(float, re.search(r"\| overlap \|(.*)", output)[1].split("|")[:4])
    assert auc > 0.6 and low < change < high


@share_compilation_cache
def test_page_compares_two_losses():
    namespace = run_block("".join([IMPORT_BLOCK, *TRACKER_BLOCKS]).replace(FULL_SIZE, SMALL_SIZE))
    assert namespace["low"] < namespace["change"] < namespace["high"]


@share_compilation_cache
def test_notebook_is_stored_clean_and_draws_its_figures():
    notebook = nbformat.read(NOTEBOOK_PATH, 4)
    cells = list_code_cells(notebook)
    assert not any(cell.outputs or cell.execution_count or cell.metadata for cell in cells)
    assert notebook.metadata.language_info == {"name": "python"}
    cells[-1].source = cells[-1].source.replace(FULL_SIZE, SMALL_SIZE)
    nbclient.NotebookClient(notebook).execute()
    assert sum("image/png" in output.get("data", {}) for cell in cells for output in cell.outputs) == 6
