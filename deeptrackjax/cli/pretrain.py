"""usage: deeptrackjax pretrain DATA --out=WEIGHTS.safetensors [flags]

--model=encoder trains DLT's encoder. DATA is an image directory, a .npy or .npz file, or a CIFAR
binary archive.
--model=detector trains a class cue for DeepTrack. DATA is the FDDB directory, or a file of
image,x,y,w,h rows.
--model=box-head trains the box head of fast and robust. DATA is any dataset that evaluate reads.

With --out=NAME.safetensors, the training curves go to NAME.curves.csv and NAME.curves.png.
To resume the training of an encoder or a box head, run the same command again.
"""

import shlex
from pathlib import Path

from absl import flags

from deeptrackjax.cli import process
from deeptrackjax.cli.flags import Parser
from deeptrackjax.core.specs import Config
from deeptrackjax.io import files
from deeptrackjax.pretraining.curves import Curves
from deeptrackjax.pretraining.recipes import (
    CHECKPOINT_SECONDS,
    BoxHeadConfig,
    DetectorConfig,
    PretrainConfig,
    strip_directory,
)

OBJECTIVE_FLAGS = "reconstruction", "penalty"
PATH_FLAGS = "weights", "imagenet"


def main(arguments: list[str]) -> None:
    """Trains the model that --model selects, and writes its weights."""
    commands = {"encoder": _run_encoder, "detector": _run_detector, "box-head": _run_box_head}
    parser = Parser(__doc__, "DATA")
    parser.add_flag(
        "enum",
        "model",
        "encoder",
        "Model to train. Combine with --help to list its settings.",
        enum_values=commands,
    )
    parser.add_flag("string", "out", None, "Weights file to write.")
    parser.add_flag("boolean", "curves", True, "Write the training curves beside --out, as a CSV and a plot.")
    parser.add_flag("string", "tensorboard", None, "Directory to write TensorBoard's events to.")
    parser.parse_known_flags(arguments)
    commands[parser.values.model](parser, arguments)


def _run_encoder(parser: Parser, arguments: list[str]) -> None:
    for name, description in [
        (
            "reconstruction",
            "Replaces the squared error, as module:function or file.py:function(name=literal). It maps the "
            "clean and the reconstructed inputs to one error per image.",
        ),
        (
            "penalty",
            "Replaces the sparsity penalty, as module:function or file.py:function(name=literal). It maps "
            "(activity, target) to a scalar, and also gets params, inputs, encode or key if it names them.",
        ),
        ("coordinator", "HOST:PORT on which process 0 listens, for training with several processes."),
    ]:
        parser.add_flag("string", name, None, description)
    parser.add_flag("integer", "processes", 1, "Number of processes that join --coordinator.", lower_bound=1)
    parser.add_flag(
        "integer", "process_id", 0, "Index of this process among --processes, from 0.", lower_bound=0
    )
    parser.add_flag(
        "float",
        "checkpoint_seconds",
        CHECKPOINT_SECONDS,
        "Minimum seconds between checkpoints.",
        lower_bound=0,
    )
    data_path, output_path, config, command = _parse_arguments(parser, arguments, PretrainConfig())
    # Processes share the output directory, so only the first writes.
    curves = Curves() if parser.values.coordinator and parser.values.process_id else _make_curves(parser)
    import jax

    from deeptrackjax.pretraining import encoder

    values = parser.values
    references = {name: str(values[name].value) for name in OBJECTIVE_FLAGS if values[name].value}

    def train_encoder() -> float | None:
        with curves:
            return encoder.pretrain_encoder(
                data_path, output_path, config, references, values.checkpoint_seconds, command, curves
            )

    def train_distributed() -> float | None:
        # The preemption service would replace the SIGTERM handler with one that only sets a flag.
        jax.config.update("jax_enable_preemption_service", False)
        encoder.init_distributed(values.coordinator, values.processes, values.process_id)
        return train_encoder()

    # A distributed process blocks in native code while it waits for the others.
    error = process.call_interruptibly(train_distributed) if values.coordinator else train_encoder()
    if error is not None:
        process.log_message(
            f"wrote {output_path}, trained on {process.get_device_name()}; held-out error {error:.3f}"
        )


def _run_detector(parser: Parser, arguments: list[str]) -> None:
    data_path, output_path, config, command = _parse_arguments(parser, arguments, DetectorConfig())
    from deeptrackjax.pretraining import detector

    with _make_curves(parser) as curves:
        metrics = detector.pretrain_detector(data_path, output_path, config, command, curves)
    summary = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
    process.log_message(f"wrote {output_path}; on held-out images: {summary}")


def _run_box_head(parser: Parser, arguments: list[str]) -> None:
    parser.add_flag("string", "weights", None, "Box head file to fine-tune. The default is the bundled head.")
    parser.add_flag(
        "string",
        "imagenet",
        None,
        "Train a new head on these timm MobileNetV3-Small weights: a Hugging Face name, directory or file.",
    )
    data_path, output_path, config, command = _parse_arguments(parser, arguments, BoxHeadConfig())
    from deeptrackjax.pretraining.box_head import training

    values = parser.values
    with _make_curves(parser) as curves:
        ious = training.pretrain_box_head(
            data_path, output_path, config, values.weights, values.imagenet, command, curves
        )
    message = f"wrote {output_path}, trained on {process.get_device_name()}"
    if ious:
        message += f"; mean IoU on held-out sequences {ious['before']:.3f} before, {ious['after']:.3f} after"
    process.log_message(message)


def _parse_arguments(
    parser: Parser, arguments: list[str], defaults: Config
) -> tuple[Path, Path, Config, str]:
    """Parses `arguments` with a flag for each setting of `defaults`, and then configures JAX.

    Returns the data path, the output path, the config, and a command line that reproduces the weights.
    """
    parser.add_setting_flags(defaults)
    (data_path,) = map(Path, parser.parse_arguments(arguments))
    parser.require_flags("out")
    values, config = parser.values, parser.apply_setting_overrides(defaults)
    output_path = Path(values.out)
    files.check_writable(output_path, data_path)
    process.configure_jax()
    # Weights files get published, so the recorded command has no directory names.
    command = ["deeptrackjax", "pretrain", data_path.absolute().name, f"--out={output_path.name}"]
    for name in "model", *OBJECTIVE_FLAGS, *PATH_FLAGS, *config.as_dict():
        if name in values and values[name].present:
            command.append(f"--{name}={_format_flag_value(values[name])}")
    return data_path, output_path, config, shlex.join(command)


def _make_curves(parser: Parser) -> Curves:
    values = parser.values
    tensorboard_directory = Path(values.tensorboard) if values.tensorboard else None
    return Curves(Path(values.out) if values.curves else None, tensorboard_directory)


def _format_flag_value(flag: flags.Flag) -> str:
    if isinstance(flag.value, list):
        return ",".join(flag.value)
    if flag.name in (*OBJECTIVE_FLAGS, "optimizer"):
        return strip_directory(str(flag.value))
    return Path(str(flag.value)).name if flag.name in PATH_FLAGS else str(flag.value)
