"""Reading models from the Hugging Face cache."""

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy

from deeptrackjax.io import hub

PINNED_COMMIT, LATEST_COMMIT = "bbd144b3e5565108aad885f145491d11bc6ce807", "f" * 40


@pytest.mark.parametrize(("revision", "expected_version"), [("", 1), ("@main", 2)])
def test_default_model_is_pinned_unless_a_revision_is_given(
    tmp_path, monkeypatch, revision, expected_version
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model_directory = tmp_path / "models--timm--resnet18.tv_in1k"
    for version, commit in enumerate([PINNED_COMMIT, LATEST_COMMIT], 1):
        (directory := model_directory / "snapshots" / commit).mkdir(parents=True)
        safetensors.numpy.save_file({"version": np.array([version])}, directory / "model.safetensors")
    (model_directory / "refs").mkdir()
    (model_directory / "refs" / "main").write_text(LATEST_COMMIT)
    assert hub.read_tensors(f"timm/resnet18.tv_in1k{revision}")["version"] == expected_version
