"""The encoder's command and checkpoint identity, without a complete training run."""

import functools
import shlex

import jax
import numpy as np
import optax
import pytest

from deeptrackjax import InputError
from deeptrackjax.io import tensors
from deeptrackjax.pretraining import encoder
from deeptrackjax.pretraining.autoencoder import Objective
from deeptrackjax.pretraining.recipes import PretrainConfig
from deeptrackjax.pretraining.training_loop import Checkpoint
from deeptrackjax.trackers import weight_files


def test_recorded_command_reproduces_the_metadata(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(encoder, "train_encoder", lambda *_, **__: ({}, [{"stage": "patches", "error": 0}]))
    np.save("images.npy", np.zeros((20, 32, 32), np.uint8))
    (tmp_path / "terms.py").write_text("def penalty(activity, target, unit): return activity.mean()")
    flags = "--out=weights", f"--penalty={tmp_path}/terms.py:penalty(unit='1/2')", "--widths=5,2", "--notied"
    assert run_cli("pretrain", "images.npy", *flags)[0] == 0
    metadata = tensors.read_metadata(tmp_path / "weights", weight_files.ENCODER_KIND)
    expected = (
        "pretrain images.npy --out=weights --penalty=terms.py:penalty(unit='1/2') --widths=5,2 --tied=False"
    )
    assert shlex.split(metadata["command"]) == ["deeptrackjax", *expected.split()]
    assert run_cli(*expected.split())[0] == 0
    assert tensors.read_metadata(tmp_path / "weights", weight_files.ENCODER_KIND) == metadata


def test_directory_without_images_is_rejected(assert_cli_error, tmp_path):
    assert_cli_error("contains no images", "pretrain", tmp_path, f"--out={tmp_path}/weights")


def test_resume_compares_what_user_functions_compute(tmp_path, monkeypatch):
    images, checkpoint_path = np.zeros((20, 32, 32, 1), np.uint8), tmp_path / "checkpoint"
    config = PretrainConfig(widths=(5,), batch_size=8)
    save_if_due = Checkpoint.save_if_due

    def save_and_interrupt(*arguments):
        save_if_due(*arguments)
        raise KeyboardInterrupt

    def train(power=2, weight=1, momentum=0.5):
        objective = Objective(lambda x, y: ((x - y) ** power).mean(axis=1), lambda h, _: weight * h.mean())
        optimizer_factory = functools.partial(optax.sgd, momentum=momentum)
        encoder.train_encoder(images, config, objective, optimizer_factory, checkpoint_path, 0)

    monkeypatch.setattr(Checkpoint, "save_if_due", save_and_interrupt)
    with jax.enable_x64(True), pytest.raises(KeyboardInterrupt):
        train()
    for name, change in {
        "reconstruction": {"power": 4},
        "penalty": {"weight": 2},
        "optimizer": {"momentum": 0.9},
    }.items():
        with pytest.raises(InputError, match=f"different {name}"):
            train(**change)
    with pytest.raises(KeyboardInterrupt):
        train()
    assert len(Checkpoint(checkpoint_path, encoder.CHECKPOINT_KIND, {}, 0).history) == 2
