"""The configs of offline training. This module does not import JAX."""

import dataclasses
from pathlib import Path

from deeptrackjax.core import plugins
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.settings import Outline, Settings, setting
from deeptrackjax.trackers.dlt.architecture import Architecture

PATCH_COUNT = 5  # The first layer is initialized from autoencoders on this many patches of an image.
CHECKPOINT_SECONDS = 30.0  # The default minimum time between checkpoints.
MAX_SEED = 2**32 - 1
MAX_EPOCHS = 100_000


def strip_directory(reference: str) -> str:
    """Returns "directory/file.py:function(arguments)" without its directory, for a file that is published."""
    name, _ = plugins.parse_call(reference)
    return reference.replace(name, Path(name).name, 1)


@dataclasses.dataclass(frozen=True)
class PretrainConfig(Settings):
    """The settings of the stacked denoising autoencoder that becomes DLT's encoder."""

    OUTLINE = Outline(parts={"network": "widths", "objective": "corruption", "optimization": "batch_size"})

    widths: tuple[int, ...] = setting(
        Architecture().widths,
        f"Units in each encoder layer (DLT paper, Fig. 1b). The first is a multiple of {PATCH_COUNT}.",
        at_least=1,
        at_most=16_384,
    )
    activation: str = setting(
        Architecture().activation,
        "Activation function of every layer (f in the DLT paper's Eq. 5).",
        choices=("sigmoid", "tanh"),
    )
    colour: bool = setting(False, "Train on RGB images instead of grayscale (DLT paper, section 3.1.1).")
    tied: bool = setting(
        True, "Use the encoder's transposed weights in the decoder (DLT paper, section 3.1.2)."
    )
    corruption: str = setting(
        "gaussian",
        "Type of noise that corrupts the autoencoder's input (DLT paper, section 3.1.2).",
        choices=("gaussian", "masking", "salt_and_pepper"),
    )
    noise: float = setting(
        0.0004,
        "Strength of the input corruption: the variance for gaussian (DLT paper, section 4.1), or the "
        "fraction of corrupted values for masking and salt_and_pepper.",
        at_most=1,
    )
    weight_decay: float = setting(
        0.0001, "Coefficient of the L2 penalty on the weights (λ in the DLT paper's Eq. 4)."
    )
    sparsity: float = setting(
        0.05,
        "Target mean activation of each hidden unit (ρ in the DLT paper's Eq. 6).",
        above=0,
        at_most=0.99,
    )
    sparsity_weight: float = setting(
        0.4, "Weight of the sparsity penalty, relative to the reconstruction error of one image."
    )
    batch_size: int = setting(
        100,
        "Images per training step, rounded up to a multiple of the device count.",
        at_least=1,
        at_most=65_536,
    )
    optimizer: str = setting(
        "sgd",
        "An Optax optimizer such as sgd or adam(b1=0.8), or a module:function that maps a learning rate "
        "schedule to one.",
    )
    momentum: float = setting(0.9, "Momentum of the sgd optimizer. Other optimizers ignore it.", at_most=1)
    patch_rate: float = setting(
        2.0, "Peak learning rate of the five patch autoencoders that initialize the first layer.", above=0
    )
    layer_rate: float = setting(1.0, "Peak learning rate of layer-wise training.", above=0)
    finetune_rate: float = setting(0.1, "Peak learning rate of the final fine-tuning of all layers.", above=0)
    patch_epochs: int = setting(
        100,
        "Epochs of the five patch autoencoders that initialize the first layer.",
        at_least=1,
        at_most=MAX_EPOCHS,
    )
    layer_epochs: int = setting(
        8, "Epochs of layer-wise training, per layer.", at_least=1, at_most=MAX_EPOCHS
    )
    finetune_epochs: int = setting(
        5, "Epochs of the final fine-tuning of all layers.", at_least=1, at_most=MAX_EPOCHS
    )
    held_out: int = setting(
        1000,
        "Number of images held out for validation, limited to a tenth of the dataset.",
        at_least=1,
        at_most=100_000,
    )
    seed: int = setting(
        0, "Seed of the initial weights, the input noise and the order of images.", at_most=MAX_SEED
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.widths[0] % PATCH_COUNT:
            raise InputError(
                f"the first of widths must be a multiple of {PATCH_COUNT}, the number of patch autoencoders, "
                f"not {self.widths[0]}"
            )

    @property
    def architecture(self) -> Architecture:
        """The architecture of the encoder that this config trains."""
        return Architecture(self.widths, self.activation, self.colour)


@dataclasses.dataclass(frozen=True)
class DetectorConfig(Settings):
    """The settings of `pretrain --model=detector`, which trains a class cue for DeepTrack."""

    steps: int = setting(6000, "Number of training steps.", at_least=1)
    batch_size: int = setting(
        16, "Image regions per training step. Each region contains 289 patches.", at_least=1, at_most=1024
    )
    rate: float = setting(0.01, "Initial learning rate of AdamW, with cosine decay to zero.", above=0)
    weight_decay: float = setting(0.02, "Decoupled weight decay of AdamW.")
    held_out: float = setting(0.2, "Fraction of the images held out to measure accuracy.", at_most=1)
    seed: int = setting(
        0, "Seed of the initial weights, the held-out split and the sampled regions.", at_most=MAX_SEED
    )


@dataclasses.dataclass(frozen=True)
class BoxHeadConfig(Settings):
    """The settings of `pretrain --model=box-head`, which trains the box head of `fast` and `robust`."""

    steps: int = setting(1000, "Number of training steps.", at_least=1, at_most=10**7)
    batch_size: int = setting(
        32,
        "Examples per training step. Each has two template crops and a search crop.",
        at_least=1,
        at_most=1024,
    )
    rate: float = setting(0.001, "Peak learning rate, with linear warmup and linear decay to zero.", above=0)
    backbone: str = setting(
        "late",
        "Which layers of the MobileNet backbone are trained. On a CPU, all takes ten times as long as late.",
        choices=("late", "all"),
    )
    backbone_rate: float = setting(
        0.3, "Learning rate of each backbone channel, as a multiple of --rate times the RMS of its weights."
    )
    weight_decay: float = setting(0.05, "Decoupled weight decay of the weight matrices outside the backbone.")
    real_share: float = setting(
        0.5,
        "Fraction of examples that show an annotated target. The rest show synthetic objects or background.",
        at_most=1,
    )
    frames: int = setting(120, "Maximum number of frames sampled from one sequence.", at_least=1)
    held_out: float = setting(0.2, "Fraction of the sequences held out to measure IoU.", at_most=0.9)
    seed: int = setting(
        0, "Seed of the initial weights, the held-out split and the sampled examples.", at_most=MAX_SEED
    )
