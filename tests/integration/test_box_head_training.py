"""The box head on sampled triplets, and a complete run of its training."""

import shutil

import jax
import numpy as np
import pytest

import deeptrackjax
from deeptrackjax.cli import main
from deeptrackjax.core import boxes, hashing
from deeptrackjax.io import datasets, tensors
from deeptrackjax.pretraining.box_head import crop_dataset, training
from deeptrackjax.trackers import weight_files
from deeptrackjax.trackers.dcf import box_head

pytestmark = pytest.mark.xdist_group("box head")

# All tests use this batch size and one 12-frame sequence, so that the sampler is compiled once.
BATCH_SIZE = 4
FLAGS = "--model=box-head", "--steps=3", f"--batch_size={BATCH_SIZE}", "--held_out=0.5"


@pytest.fixture(scope="module")
def bundled_params():
    return weight_files.load_box_head(weight_files.BOX_HEAD_PATH)


@pytest.fixture(scope="module")
def trained_path(dataset, tmp_path_factory):
    """The weights of an uninterrupted run. The checkpoint of its first step is kept beside them."""
    path, save_tree = tmp_path_factory.mktemp("trained") / "head", tensors.save_tree

    def save_and_keep_first(file, *arguments):
        save_tree(file, *arguments)
        if not path.with_name("first.checkpoint").exists():
            shutil.copy(file, path.with_name("first.checkpoint"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "CHECKPOINT_SECONDS", 0)
        patch.setattr(tensors, "save_tree", save_and_keep_first)
        main.main(["pretrain", str(dataset), *FLAGS, f"--out={path}"])
    return path


def test_bundled_head_localizes_sampled_targets_and_detects_absence(dataset, bundled_params):
    crops = crop_dataset.build_crop_dataset(datasets.find_sequences(dataset)[:1], 12, 0)

    @jax.jit
    def evaluate_batch(params, batch):
        features = box_head.extract_features(params, batch.crops)
        prediction = box_head.locate_target(params, features[:, 2], features[:, :2])
        true_boxes = jax.vmap(box_head.edges_to_box)(batch.edges)
        iou = boxes.overlap(jax.vmap(box_head.edges_to_box)(prediction.edges), true_boxes)
        initial_iou = boxes.overlap(box_head.edges_to_box(box_head.REFERENCE_BOX), true_boxes)
        return iou - initial_iou, jax.nn.sigmoid(prediction.iou_logit), batch.is_present

    batches = (training.sample_batch(BATCH_SIZE, 0.4, jax.random.key(seed), crops) for seed in range(24))
    results = [evaluate_batch(bundled_params, batch) for batch in batches]
    iou_gain, quality, is_present = map(np.concatenate, zip(*results, strict=True))
    assert iou_gain[is_present].mean() > 0.1
    assert quality[is_present].mean() > 0.6 and quality[~is_present].mean() < 0.35


def test_training_changes_the_weights_and_records_provenance(trained_path, bundled_params):
    metadata = tensors.read_metadata(trained_path, weight_files.BOX_HEAD_KIND)
    assert "--steps=3" in metadata["command"] and metadata["held_out"]["after"] > 0.5
    assert hashing.hash_pytree(weight_files.load_box_head(trained_path)) != hashing.hash_pytree(
        bundled_params
    )


def test_fast_loads_the_trained_head(trained_path):
    bundled, trained = (deeptrackjax.make_tracker("fast", weights=path) for path in (None, trained_path))
    assert trained.get_identity()["weights_sha256"] != bundled.get_identity()["weights_sha256"]


def test_training_resumes_to_the_same_weights(run_cli, assert_cli_error, dataset, trained_path, tmp_path):
    shutil.copy(trained_path.with_name("first.checkpoint"), tmp_path / "head.checkpoint")
    command = "pretrain", dataset, *FLAGS, f"--out={tmp_path}/head"
    assert_cli_error("rate=0.001, not 0.1", *command, "--rate=0.1")
    assert run_cli(*command)[0] == 0 and not (tmp_path / "head.checkpoint").exists()
    assert (tmp_path / "head").read_bytes() == trained_path.read_bytes()
    curves = (tmp_path / "head.curves.csv").read_text()
    assert curves.startswith("step,stage,loss,iou\n1,box head,")
    assert curves == trained_path.with_name("head.curves.csv").read_text()
