"""The definition of a tracker as one value. This module does not import JAX."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.settings import Settings

if TYPE_CHECKING:
    from deeptrackjax.core.losses import Loss
    from deeptrackjax.core.tracker import Parts

COMPONENT_NAMES = ("optimizer", "likelihood")
FUNCTION_NAMES = ("loss", *COMPONENT_NAMES)  # A preset may have these entries besides its settings.

Config = TypeVar("Config", bound=Settings)
Config_contra = TypeVar("Config_contra", bound=Settings, contravariant=True)


class Build(Protocol[Config_contra]):
    """The signature of `TrackerSpec.build`."""

    def __call__(self, config: Config_contra, loss: "Loss | None", weights: str | None, /) -> "Parts":
        """Loads any weights, and binds the algorithm to `config` and `loss`.

        `loss` is the user's, or else the spec's. `weights` is the user's path or model name, or None.
        """


@dataclasses.dataclass(frozen=True)
class TrackerSpec(Generic[Config]):
    """The definition of a tracker. `make_tracker` takes one, and `--tracker=module:name` names one."""

    name: str  # Appears in saved states and messages, and is the default name of a run.
    config: Config
    build: Build[Config]
    loss: "str | Loss | None" = None  # In any form that `make_tracker` takes.
    # Named sets of changes to `config`. The entry "loss" selects a loss.
    presets: Mapping[str, Mapping[str, object]] = dataclasses.field(default_factory=dict, hash=False)
    weights: str | None = None  # Passed to `build`. None selects the tracker's default weights.
    overrides: tuple[str, ...] = ()  # The fields and settings that a caller has changed from the defaults.
    # Whether `build` may be called again with traced numbers, so that other values compile nothing.
    traceable: bool = False
    # Those of "optimizer" and "likelihood" that a built-in tracker takes. None selects its own.
    components: Mapping[str, object] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and isinstance(self.config, Settings) and callable(self.build)):
            raise InputError("a TrackerSpec needs a name, an instance of Settings and a function to build it")

    def configured(self, preset: str | None = None, /, **settings: object) -> Config:
        """Returns `config` with the settings of `preset` applied, and then `settings`."""
        if preset is not None and preset not in self.presets:
            preset_names = ", ".join(self.presets) or "none"
            raise InputError(f"unknown preset {preset!r}; {self.name} has {preset_names}")
        changes = {**self.presets.get(preset or "", {}), **settings}
        ignored_names = set(FUNCTION_NAMES) - vars(self.config).keys()
        return self.config.replace(**{name: changes[name] for name in changes if name not in ignored_names})
