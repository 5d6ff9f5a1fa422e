"""Complete training runs of a tiny encoder: in this process, after a kill, and over several devices."""

import functools
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pandas as pd
import pytest

import deeptrackjax
from deeptrackjax import autoencoder
from deeptrackjax.cli import main
from deeptrackjax.io import tensors
from deeptrackjax.trackers import weight_files
from tests.helpers import ROOT

pytestmark = pytest.mark.xdist_group("pretraining")

FLAGS = (
    *("--widths=10,4", "--batch_size=8", "--patch_epochs=5", "--layer_epochs=1", "--finetune_epochs=1"),
    *("--patch_rate=0.03", "--layer_rate=0.003", "--finetune_rate=0.003"),
)
TIMEOUT_SECONDS = 300


@pytest.fixture(scope="module")
def make_arguments(tmp_path_factory):
    """Builds the arguments that train on 80 images, each with a uniform left and a uniform right half."""
    data_path = tmp_path_factory.mktemp("images") / "images.npy"
    halves = np.random.default_rng(0).integers(256, size=(80, 1, 2), dtype=np.uint8)
    np.save(data_path, halves.repeat(32, 1).repeat(16, 2))
    return lambda output_path, *flags: ["pretrain", str(data_path), *FLAGS, f"--out={output_path}", *flags]


@pytest.fixture(scope="module")
def reference_path(make_arguments, tmp_path_factory):
    """The weights of an uninterrupted run."""
    path = tmp_path_factory.mktemp("reference") / "weights"
    main.main(make_arguments(path))
    return path


@pytest.fixture
def start_process(make_arguments, tmp_path):
    """Starts a CPU process that writes `tmp_path / "weights"`, and kills it when the test ends."""
    processes = []

    def start(*flags, **environment):
        arguments = [sys.executable, "-m", "deeptrackjax", *make_arguments(tmp_path / "weights", *flags)]
        processes.append(subprocess.Popen(arguments, env=os.environ | environment | {"JAX_PLATFORMS": "cpu"}))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def assert_weights_close(path, expected_path, tolerance):
    actual, expected = (weight_files.load_encoder(file)[1] for file in (path, expected_path))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), actual, expected)


def assert_curves_close(path, expected_path):
    actual, expected = (pd.read_csv(f"{file}.curves.csv") for file in (path, expected_path))
    assert list(actual.epoch) == list(range(1, 9))
    pd.testing.assert_frame_equal(actual, expected, rtol=0.01)


def test_weights_record_their_provenance_and_load(reference_path):
    metadata = tensors.read_metadata(reference_path, weight_files.ENCODER_KIND)
    assert metadata["command"].startswith("deeptrackjax pretrain images.npy --out=weights")
    assert metadata["images"] == 80
    assert [record["stage"] for record in metadata["held_out"]] == [
        "patches",
        "layer 1",
        "layer 2",
        "unrolled",
    ]
    assert metadata["held_out"][0]["error"] < 256 / 12  # The error of predicting mid-gray.
    assert deeptrackjax.make_tracker("dlt", weights=reference_path).name == "dlt"


def test_killed_run_resumes_to_the_same_weights(
    make_arguments, start_process, reference_path, run_cli, assert_cli_error, tmp_path
):
    output_path, checkpoint_path = tmp_path / "weights", tmp_path / "weights.checkpoint"
    process = start_process("--checkpoint_seconds=0")
    while not checkpoint_path.exists() and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    assert process.wait() != 0 and not output_path.exists()
    assert_cli_error("seed=0, not 1", *make_arguments(output_path, "--seed=1"))
    assert run_cli(*make_arguments(output_path))[0] == 0 and not checkpoint_path.exists()
    # The subprocess computed its epochs on the CPU, which rounds differently from an accelerator.
    assert_weights_close(output_path, reference_path, 0 if jax.default_backend() == "cpu" else 3e-3)
    assert_curves_close(output_path, reference_path)


def test_documented_contractive_penalty_trains(
    make_arguments, reference_path, run_cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "pretraining.md").read_text(encoding="utf-8")
    loop, source = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(source.splitlines()) < 15
    (tmp_path / "mine.py").write_text(source, encoding="utf-8")
    contractive = runpy.run_path("mine.py")["contractive"]

    @jax.jit
    def compute_penalties(images):
        layers = autoencoder.init(jax.random.key(0), widths=[10])
        encode = functools.partial(autoencoder.encode, layers)
        penalty = functools.partial(contractive, encode(images), 0.05, params=layers[0].params)
        jacobians = jax.vmap(jax.jacobian(encode))(images)
        return penalty(strength=1) - penalty(strength=0), (jacobians**2).sum() / len(images)

    images = np.random.default_rng(0).random((100, 1024), np.float32)
    np.testing.assert_allclose(*compute_penalties(images), rtol=1e-2)

    assert run_cli(*make_arguments("weights", "--penalty=mine.py:contractive(strength=1000)"))[0] == 0
    trained, reference = (autoencoder.load_encoder(path)[0] for path in ("weights", reference_path))
    assert np.linalg.norm(trained.params["kernel"]) < 0.9 * np.linalg.norm(reference.params["kernel"])

    exec(loop, {"images": images})
    assert deeptrackjax.make_tracker("dlt", weights="my_encoder.safetensors").name == "dlt"


def test_two_processes_with_two_devices_each_match_one_device(start_process, reference_path, tmp_path):
    flags = f"--coordinator=127.0.0.1:{find_free_port()}", "--processes=2", "--batch_size=5"
    processes = [
        start_process(*flags, f"--process_id={index}", JAX_NUM_CPU_DEVICES="2") for index in range(2)
    ]
    assert [process.wait(TIMEOUT_SECONDS) for process in processes] == [0, 0]
    # The batch size is rounded up to a multiple of the four devices.
    assert tensors.read_metadata(tmp_path / "weights", weight_files.ENCODER_KIND)["batch_size"] == 8
    assert_weights_close(tmp_path / "weights", reference_path, 3e-3)
    assert_curves_close(tmp_path / "weights", reference_path)


@pytest.mark.parametrize("is_waiting_for_peer", [False, True])
def test_sigterm_stops_a_distributed_process(start_process, tmp_path, is_waiting_for_peer):
    port = find_free_port()
    flags = f"--coordinator=127.0.0.1:{port}", f"--processes={1 + is_waiting_for_peer}"
    process = start_process(*flags, "--patch_epochs=10000", "--checkpoint_seconds=0")
    while process.poll() is None and not (
        is_listening(port) if is_waiting_for_peer else (tmp_path / "weights.checkpoint").exists()
    ):
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 130
    assert is_waiting_for_peer or (tmp_path / "weights.curves.png").exists()
