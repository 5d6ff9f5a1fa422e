"""Fixtures: a short generated scene, trackers at small settings, and the command line in this process."""

import contextlib
import functools
import gc
import os
from fractions import Fraction

import hypothesis
import jax
import numpy as np
import pytest
from PIL import Image

import deeptrackjax
from deeptrackjax.cli import main, process
from deeptrackjax.evaluation import contract
from deeptrackjax.io import jax_config
from deeptrackjax.io.annotations import box_files
from experiments.benchmarks import random_networks
from tests.clip import track_clip as track_clip
from tests.helpers import ROOT

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")

SHARED_DATA = ROOT.parent / "shared" / "data"
# Compilation dominates the suite's time, and these halve it. Set XLA_FLAGS to replace them.
FAST_COMPILE_FLAGS = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
if jax.__version_info__ < (0, 11):
    FAST_COMPILE_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
SMALL_SETTINGS = {
    "fast": {},
    "robust": {"deep_cells": 4, "deep_channels": 4, "deep_score_share": 0.1, "deep_confidence_share": 0.1},
    "precise": {"crop_size": 64, "memories": 3},
    "dlt": {"particles": 200, "update_every": 6},
    "deeptrack": {"pool_size": 6, "first_steps": 40},
    "deeptrack-face": {"pool_size": 6, "first_steps": 40},
}


def pytest_configure():
    """Shares one compilation cache among all workers, subprocesses and runs, separate from the user's."""
    os.environ.setdefault("XLA_FLAGS", " ".join(FAST_COMPILE_FLAGS))
    directory = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".xla_cache"))
    jax.config.update("jax_compilation_cache_dir", directory)
    jax_config.configure_jax()
    gc.set_threshold(100_000)  # Tracing creates many objects and little garbage.


@pytest.fixture(scope="session")
def shared():
    if not (SHARED_DATA / "otb").is_dir():
        pytest.skip("needs real sequences in ../shared/data, which are not part of the repository")
    return SHARED_DATA


@pytest.fixture(scope="session")
def scene():
    """Twelve frames and their ground truth."""
    return contract.short_scene()


@pytest.fixture(scope="session")
def resnet_directory(tmp_path_factory):
    """A random ResNet-18 as timm stores one, so that `robust` is tested without a download."""
    return random_networks.write_resnet(tmp_path_factory.mktemp("resnet"))


@pytest.fixture(scope="session")
def sam_directory(tmp_path_factory):
    """A small random SAM 2.1 as Hugging Face stores one."""
    hiera = {
        "blocks_per_stage": [1, 1, 2, 1],
        "embed_dim_per_stage": [4, 8, 16, 32],
        "num_attention_heads_per_stage": [1, 1, 2, 2],
        "window_size_per_stage": [8, 4, 14, 7],
        "global_attention_blocks": [],
        "window_positional_embedding_background_size": [7, 7],
    }
    config = {
        "vision_config": {"backbone_config": hiera},
        "mask_decoder_config": {"hidden_size": 16, "num_attention_heads": 2, "mlp_dim": 16},
        "memory_encoder_output_channels": 8,
        "memory_attention_num_layers": 1,
        "memory_attention_feed_forward_hidden_size": 16,
    }
    return random_networks.write_sam(tmp_path_factory.mktemp("sam"), config)


@pytest.fixture(scope="session")
def make_small_tracker(resnet_directory, sam_directory):
    @functools.cache
    def make_tracker(name, loss=None, **settings):
        weights = {"robust": resnet_directory, "precise": sam_directory}.get(name)
        settings = SMALL_SETTINGS.get(name, {}) | settings
        return deeptrackjax.make_tracker(name, loss, weights=weights, **settings)

    return make_tracker


@pytest.fixture
def count_compiles():
    """Returns a context manager that lists the programs that JAX compiles, or loads from its disk cache."""

    @contextlib.contextmanager
    def record_compiles():
        names = []

        def record_event(event, _, **details):
            if event.endswith("backend_compile_duration"):
                names.append(details["fun_name"])

        jax.monitoring.register_event_duration_secs_listener(record_event)
        yield names
        jax.monitoring.unregister_event_duration_listener(record_event)

    return record_compiles


@pytest.fixture
def replace_tracking(monkeypatch):
    """Returns a function that makes the runner call a fake `run_job`, and returns the list of its jobs."""

    def install_fake(run_job):
        completed = []

        def record_job(job):
            completed.append(job)
            return run_job(job)

        monkeypatch.setattr(
            "deeptrackjax.evaluation.runner.run_jobs", lambda jobs: enumerate(map(record_job, jobs))
        )
        return completed

    return install_fake


@pytest.fixture
def run_cli(capsys):
    """Runs the command line, and returns its status, output and errors."""

    def run_command(*arguments):
        capsys.readouterr()
        status = process.run_and_get_status(main.main, [str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def assert_cli_error(run_cli):
    """Asserts that a command fails with one line, which holds `message`."""

    def assert_error(message, *arguments):
        status, _, errors = run_cli(*arguments)
        assert status == 1
        assert errors.count("\n") == 1 and message in errors, errors

    return assert_error


@pytest.fixture(scope="session")
def write_frames():
    def write_files(directory, frames, pattern="{}.png"):
        directory.mkdir(parents=True)
        for number, frame in enumerate(frames, 1):
            Image.fromarray(frame).save(directory / pattern.format(number))
        return directory

    return write_files


@pytest.fixture(scope="session")
def dataset(tmp_path_factory, scene, write_frames):
    """OTB's layout: the scene as Deer, and backwards as David."""
    root, (frames, ground_truth) = tmp_path_factory.mktemp("otb"), scene
    for name, direction in ("Deer", 1), ("David", -1):
        write_frames(root / name / "img", frames[::direction], "{:04}.png")
        (root / name / "groundtruth_rect.txt").write_text(
            box_files.format_boxes(ground_truth[::direction] + [1, 1, 0, 0])
        )
    return root


@pytest.fixture(scope="session")
def write_video():
    av = pytest.importorskip("av")

    def write_file(
        path, frames, codec="libx264", pixels="yuv444p", stamps=None, rotation=0, sound=None, **options
    ):
        """`stamps` are in milliseconds; `sound` is the codec of a tone."""
        with av.open(
            f"file:{path}", "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}
        ) as file:
            stream = file.add_stream(codec, 25, options)
            context = stream.codec_context
            context.height, context.width, context.pix_fmt = *frames[0].shape[:2], pixels
            if stamps is not None:
                stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
            if rotation:
                stream.set_display_rotation(rotation)
            audio = sound and file.add_stream(sound, 48000, layout="mono")
            for number, frame in enumerate(frames):
                video_frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")
                video_frame.pts = number if stamps is None else stamps[number]
                file.mux(stream.encode(video_frame))
            file.mux(stream.encode())
            if audio:
                tone = np.float32(np.sin(np.arange(48000 * len(frames) // 25) / 10) / 2)
                audio_frame = av.AudioFrame.from_ndarray(tone[None], "flt", "mono")
                audio_frame.sample_rate, audio_frame.pts = 48000, 0
                file.mux(audio.encode(audio_frame) + audio.encode())
        return path

    return write_file
