"""A complete training run of a class cue for DeepTrack."""

import numpy as np
import pandas as pd
from PIL import Image

import deeptrackjax
from deeptrackjax.io import tensors
from deeptrackjax.pretraining import detector
from deeptrackjax.trackers import weight_files


def test_detector_learns_to_find_crosses(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(detector, "BACKGROUND_SAMPLE_COUNT", 200)
    rng, rows, output_path = np.random.default_rng(0), ["image,x,y,w,h"], tmp_path / "cue"
    for index in range(10):
        image, (x, y) = rng.integers(100, 140, (90, 90), np.uint8), rng.integers(5, 60, 2)
        image[y + 4 : y + 20, x + 10 : x + 14] = image[y + 10 : y + 14, x + 4 : x + 20] = 255
        Image.fromarray(image).save(tmp_path / f"{index}.png")
        rows.append(f"{index}.png,{x},{y},24,24")
    (tmp_path / "boxes.csv").write_text("\n".join(rows))
    flags = "--model=detector", "--steps=60", "--batch_size=4", f"--out={output_path}"
    assert run_cli("pretrain", tmp_path / "boxes.csv", *flags)[0] == 0
    assert tensors.read_metadata(output_path, weight_files.DETECTOR_KIND)["held_out"]["roc_auc"] > 0.98
    assert deeptrackjax.make_tracker("deeptrack-face", weights=output_path).name == "deeptrack-face"
    curves = pd.read_csv(tmp_path / "cue.curves.csv")
    assert list(curves.step) == [1, 21, 41, 60] and curves.loss.iloc[-1] < curves.loss[0] / 2
    status, _, errors = run_cli("pretrain", tmp_path / "boxes.csv", *flags, "--rate=1e30")
    assert status == 1 and "diverged by step 21" in errors
