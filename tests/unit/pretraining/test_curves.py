"""The training curves that the shared loop writes, with a step that only reports its index."""

import sys

import numpy as np
import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

from deeptrackjax import InputError
from deeptrackjax.io import tensors
from deeptrackjax.pretraining.curves import Curves
from deeptrackjax.pretraining.training_loop import Checkpoint, TrainState, run_training

KIND = "a test checkpoint"


def run_stage(directory, step, interval_seconds=0, tensorboard_directory=None, **options):
    checkpoint = Checkpoint(directory / "checkpoint", KIND, {}, interval_seconds)
    with Curves(directory / "net.safetensors", tensorboard_directory) as curves:
        state = TrainState(np.float32(0), ())
        run_training(step, state, range(4), name="a b", checkpoint=checkpoint, curves=curves, **options)


def report_index(state, index):
    return state, {"loss": float(index)}


def read_rows(directory):
    return (directory / "net.curves.csv").read_text().splitlines()


def test_curves_survive_interrupts_and_are_complete_after_a_resume(tmp_path):
    def interrupt_at(stop_index):
        def step(state, index):
            if index == stop_index:
                raise KeyboardInterrupt
            return report_index(state, index)

        return step

    expected = ["step,stage,loss", *(f"{index + 1},a b,{index}.0" for index in range(4))]
    for stop_index, interval_seconds in (1, 0), (3, 3600):  # The second run passes its checkpoint.
        with pytest.raises(KeyboardInterrupt):
            run_stage(tmp_path, interrupt_at(stop_index), interval_seconds)
        assert read_rows(tmp_path) == expected[: stop_index + 1]
    assert Image.open(tmp_path / "net.curves.png").format == "PNG"
    run_stage(tmp_path, report_index)
    assert read_rows(tmp_path) == expected and not list(tmp_path.glob("*.bak"))


def test_curves_hold_interval_means_up_to_the_divergence(tmp_path):
    with pytest.raises(InputError, match="diverged"):
        run_stage(
            tmp_path, lambda state, index: (state, {"loss": [0, 1, 3e38, np.inf][index]}), log_interval=2
        )
    assert read_rows(tmp_path)[1:] == ["1,a b,0.0", "3,a b,1.5e+38", "4,a b,inf"]


def test_curves_include_the_epochs_of_a_version_2_checkpoint(tmp_path):
    metadata = {"step_count": 3, "history": [{"stage": "a b", "error": 2.0}] * 3}
    tensors.save_tree(tmp_path / "checkpoint", KIND, TrainState(np.float32(0), ()), metadata, version=2)
    run_stage(tmp_path, lambda state, _: (state, {"loss": 3.0, "error": 1.0}), unit="epoch")
    rows = read_rows(tmp_path)
    assert rows[0] == "epoch,stage,loss,error" and rows[3:] == ["3,a b,,2.0", "4,a b,3.0,1.0"]


def test_tensorboard_events_hold_every_record(tmp_path):
    run_stage(tmp_path, report_index, tensorboard_directory=tmp_path / "events")
    (path,) = (tmp_path / "events").iterdir()
    data, scalars = path.read_bytes(), []
    while data:  # A TFRecord is an 8-byte length, a 4-byte checksum, the payload and another checksum.
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12:end]), data[end + 4 :]
        scalars += [(value.tag, event.step, value.simple_value) for value in event.summary.value]
    assert scalars == [("a_b/loss", index + 1, index) for index in range(4)]


def test_unwritable_curves_are_rejected_before_the_data_is_read(assert_cli_error, tmp_path, monkeypatch):
    arguments = "pretrain", tmp_path / "absent.npy", f"--out={tmp_path}/net.safetensors"
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    assert_cli_error("deeptrackjax[tensorboard]", *arguments, f"--tensorboard={tmp_path}")
    (tmp_path / "net.curves.csv").write_text("a user's file")
    assert_cli_error("net.curves.csv, which is not an earlier run's output", *arguments)
    assert_cli_error("absent.npy", *arguments, "--nocurves")
