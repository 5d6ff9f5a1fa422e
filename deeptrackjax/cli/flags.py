"""A per-command set of absl flags, with one generated flag for each setting of a config."""

import dataclasses
import functools
import itertools
import logging
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags
from absl import logging as absl_logging  # noqa: F401 (It defines the logging flags.)

from deeptrackjax import __version__
from deeptrackjax.cli import logs, process
from deeptrackjax.core import plugins
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.settings import MAX_INTEGER, Settings
from deeptrackjax.core.specs import Config, TrackerSpec
from deeptrackjax.io.video import stream_names
from deeptrackjax.tracking import registry

if TYPE_CHECKING:
    from deeptrackjax.evaluation.parallel import ParallelConfig

# A copy of the names in `core.losses`, which imports JAX.
LOSSES = "plain, structural, truncated, overlap, squared, ranking, focal, soft_focal"
COMPONENT_HELP = {
    "optimizer": "For deeptrack and dlt, module:function that returns an Optax optimizer, as in "
    "'optax:adam(learning_rate=0.001)'.",
    "likelihood": "For dlt, module:function from the particles' scores to their log likelihoods.",
}
FLAG_KINDS = {bool: "boolean", int: "integer", float: "float", str: "string", tuple: "list"}

logger = logging.getLogger(__name__)


class _IndexingParser(flags.ArgumentParser):
    """Pairs each value with an increasing index, which records the order across different flags."""

    _counter = itertools.count()

    def parse(self, argument: str) -> tuple[int, str]:
        return next(self._counter), argument


class Parser:
    """The flags of one command. After parsing, `values` has each flag's value as an attribute.

    A repeated flag overrides its earlier value, except that a list accumulates. Across a --flagfile's
    boundary, a list overrides too.

    Args:
        usage: The text that `--help` begins with.
        *positional_names: The names of the positional arguments. The last may be "NAME..." for one or more,
            or "[NAME...]" for any number.
    """

    def __init__(self, usage: str | None, *positional_names: str) -> None:
        self.values = flags.FlagValues()
        self.values.set_gnu_getopt()
        self._usage, self._positional_names = usage, positional_names
        self._config = Settings()  # The config whose settings are flags.
        self._repeat_hints: dict[str, str] = {}  # The flags that must not repeat, with each one's error hint.
        self._accumulating_names: set[str] = set()  # The list flags whose repeats are concatenated.
        self._tracker_flag_kind = "string"
        self._logging_flags: list[flags.Flag] = []
        # Cached, because arguments are parsed twice and a --flagfile may be a pipe.
        self._expand_flagfiles = functools.cache(self.values.read_flags_from_files)
        self.add_flag("boolean", "help", False, "Show this help.", short_name="h")
        self.add_flag(
            "boolean", "helpfull", False, "Show this help with every setting and the logging flags."
        )

    def add_flag(self, kind: str, name: str, default: object, description: str, **options: object) -> None:
        """Defines the flag `name` with absl's `DEFINE_<kind>`, which receives `default` and `options`."""
        getattr(flags, f"DEFINE_{kind}")(name, default, help=description, flag_values=self.values, **options)
        if kind == "list" and name not in vars(self._config):  # A setting's list is one value.
            self._accumulating_names.add(name)

    def forbid_repeats(self, name: str, hint: str) -> None:
        """Makes a second value of the flag `name` an error that ends with `hint`, and not an override."""
        self._repeat_hints[name] = hint

    def add_ordered_flag(self, name: str, description: str) -> None:
        """Defines the repeatable string flag `name`, which `get_ordered_values` reads."""
        flags.DEFINE_multi(_IndexingParser(), flags.ArgumentSerializer(), name, [], description, self.values)

    def get_ordered_values(self, *names: str) -> list[tuple[str, str]]:
        """Returns the name and value of each occurrence of the flags `names`, in command-line order."""
        uses = sorted((index, name, text) for name in names for index, text in self.values[name].value or ())
        return [(name, text) for _, name, text in uses]

    def add_tiff_flags(self) -> None:
        """Defines --channel and --slice."""
        self.add_flag("integer", "channel", None, "The channel of a TIFF to read, from 0.", lower_bound=0)
        self.add_flag("integer", "slice", None, "The Z slice of a TIFF to read, from 0.", lower_bound=0)

    def add_seed_flag(self) -> None:
        """Defines --seed."""
        self.add_flag("integer", "seed", 0, "The random seed.", lower_bound=0, upper_bound=2**32 - 1)

    def add_parallel_flags(self) -> None:
        """Defines --workers, --scheduler and --batch, which `get_parallel_config` reads."""
        workers_help = "The number of local worker processes."
        batch_help = (
            "The number of trials in each compiled call; by default 1 on a CPU, and up to 64 on a GPU."
        )
        self.add_flag("integer", "workers", 1, workers_help, lower_bound=1, upper_bound=1024)
        self.add_flag("string", "scheduler", None, "The address of a Dask scheduler, in place of --workers.")
        self.add_flag("integer", "batch", None, batch_help, lower_bound=1, upper_bound=256)

    def get_parallel_config(self) -> "ParallelConfig":
        """Returns the values of --workers, --scheduler and --batch."""
        from deeptrackjax.evaluation.parallel import ParallelConfig

        return ParallelConfig(self.values.workers, self.values.scheduler, self.values.batch)

    def add_setting_flags(self, config: Settings) -> None:
        """Defines a flag for each setting of `config`, whose default is the value in `config`."""
        self._config = config
        for field in dataclasses.fields(config):
            if field.name in self.values:
                raise InputError(f"the setting {field.name} has the name of one of this command's flags")
            default, description = getattr(config, field.name), field.metadata["help"]
            if choices := field.metadata["choices"]:
                description += f" One of {', '.join(choices)}."
            if (maximum := field.metadata["at_most"]) < MAX_INTEGER:
                description += f" At most {maximum}."
            kind = FLAG_KINDS[type(default)]
            self.add_flag(
                kind, field.name, list(map(str, default)) if kind == "list" else default, description
            )

    def get_setting_overrides(self) -> dict[str, object]:
        """Returns the settings that are present on the command line, by name."""
        config = self._config
        overrides = {name: self.values[name].value for name in vars(config) if self.values[name].present}
        for name, value in overrides.items():
            if isinstance(value, list):
                item_type = type(getattr(config, name)[0])
                parse_item = flags.BooleanParser().parse if item_type is bool else item_type
                try:
                    overrides[name] = tuple(map(parse_item, value))
                except ValueError as error:
                    kind = "booleans" if item_type is bool else "numbers"
                    raise InputError(f"--{name} must be a list of {kind}, not {','.join(value)}") from error
        return overrides

    def apply_setting_overrides(self, config: Config) -> Config:
        """Returns a copy of `config` with the settings that are present on the command line."""
        return config.replace(**self.get_setting_overrides())

    def add_tracker_flags(self, kind: str = "string") -> None:
        """Defines --tracker, --preset, --loss and --weights. The `kind` "multi_string" lets each repeat.

        `add_tracker_setting_flags` defines --optimizer and --likelihood, with the same `kind`.
        """
        self._tracker_flag_kind = kind
        tracker_help = f"One of {', '.join(registry.BUILT_IN_TRACKERS)}, or module:name."
        loss_help = f"One of {LOSSES}, or module:function. Give arguments as in 'focal(gamma=2)'."
        weights_help = "A file from pretrain; for robust and precise, a Hugging Face model name or directory."
        self.add_flag(kind, "tracker", registry.DEFAULT_TRACKER, tracker_help)
        self.add_flag(kind, "preset", None, "A named set of settings.")
        self.add_flag(kind, "loss", None, loss_help)
        self.add_flag(kind, "weights", None, weights_help)

    def add_tracker_setting_flags(self, tracker: str, preset: str | None) -> TrackerSpec:
        """Defines a flag for each setting of `tracker`, with the defaults of `preset`. Returns its spec.

        It also defines --optimizer and --likelihood, unless a setting has that name.
        """
        if plugins.is_reference(tracker):
            process.configure_jax()  # A user's module may run JAX on import, which freezes JAX's options.
        spec = registry.find_spec(tracker)
        self.values["preset"].help += f" {spec.name} has {', '.join(spec.presets) or 'none'}."
        self.add_setting_flags(spec.configured(preset))
        for name, description in COMPONENT_HELP.items():
            if name not in self.values:
                self.add_flag(self._tracker_flag_kind, name, None, description)
        return spec

    def get_components(self) -> dict[str, Any]:
        """Returns --optimizer and --likelihood by name, if they are present and are not settings."""
        names = [name for name in COMPONENT_HELP if name not in vars(self._config)]
        return {name: self.values[name].value for name in names if self.values[name].present}

    def parse_known_flags(self, arguments: list[str]) -> None:
        """Parses only the flags that are defined so far, so that their values can select further flags."""
        self._parse_flags(arguments, known_only=True)

    def parse_arguments(self, arguments: list[str]) -> list[str]:
        """Parses all flags, applies the logging flags and returns the positional arguments.

        With --help, it prints the help and exits.
        """
        self._add_standard_flags()
        self.values.unparse_flags()
        positionals = list(map(stream_names.normalize_name, self._parse_flags(arguments)))
        has_helpshort = "helpshort" not in vars(self._config) and self.values.helpshort
        if self.values.help or self.values.helpfull or has_helpshort:
            self._print_help()
            sys.exit(0)
        if logging_values := {flag.name: flag.value for flag in self._logging_flags if flag.present}:
            logs.apply_flags(logging_values)
        logger.debug("version %s, with the flags %s", __version__, " ".join(self.serialize_flags()))
        min_count = sum(not name.startswith("[") for name in self._positional_names)
        expected = " ".join(self._positional_names) or "only flags"
        if len(positionals) < min_count or (len(positionals) > min_count and "..." not in expected):
            raise InputError(f"expected {expected}, but got {' '.join(positionals) or 'nothing'}; see --help")
        return positionals

    def parse_with_tracker(self, arguments: list[str]) -> tuple[list[str], TrackerSpec]:
        """Defines the tracker flags and the selected tracker's settings, and then parses `arguments`.

        Returns:
            The positional arguments, and the tracker's spec with all of those flags applied.
        """
        self.add_tracker_flags()
        self.parse_known_flags(arguments)
        values = self.values
        spec = self.add_tracker_setting_flags(values.tracker, values.preset)
        positionals = self.parse_arguments(arguments)
        overrides = self.get_setting_overrides() | self.get_components()
        spec = registry.resolve_spec(spec, values.loss, values.weights, values.preset, **overrides)
        logger.debug("tracker %s, loss %s, weights %s: %s", spec.name, spec.loss, spec.weights, spec.config)
        return positionals, spec

    def serialize_flags(self, excluded_names: Collection[str] = ()) -> list[str]:
        """Returns the flags that are present as command-line arguments, except `excluded_names`."""
        present_flags = [self.values[name] for name in self.values if self.values[name].present]
        texts = (flag.serialize() for flag in present_flags if flag.name not in excluded_names)
        return list(dict.fromkeys(filter(None, texts)))  # A flag with a short name is listed twice.

    def require_flags(self, *names: str) -> None:
        """Raises `InputError` if any of the flags `names` is missing or empty."""
        for name in names:
            if not self.values[name].value:
                raise InputError(f"--{name} is needed: {self.values[name].help}")

    def _add_standard_flags(self) -> None:
        """Adds --helpshort and absl's logging flags. They come last, so that a setting keeps its name."""
        if "helpshort" not in self.values:
            self.add_flag("boolean", "helpshort", False, "The same as --help.")
        for name in logs.FLAG_HELP:
            flag = flags.FLAGS[name]
            if {name, flag.short_name}.isdisjoint(self.values):
                self.values[name] = flag
                self._logging_flags.append(flag)

    def _parse_flags(self, arguments: list[str], known_only: bool = False) -> list[str]:
        try:
            positionals = self.values(["", *self._expand_flagfiles(tuple(arguments))], known_only)[1:]
            for name, texts in self._collect_values(arguments).items():
                if len(texts) > 1 and name in self._repeat_hints:
                    raise InputError(
                        f"--{name} is given both {texts[0]!r} and {texts[1]!r}: {self._repeat_hints[name]}"
                    )
                if len(texts) > 1:
                    self.values[name].parse(",".join(filter(None, texts)))
            return positionals
        except flags.UnrecognizedFlagError as error:
            known_names = ", ".join(name for name in self.values if len(name) > 1)
            raise InputError(
                f"unknown flag or setting --{error.flagname}; the known ones are {known_names}"
            ) from error
        except (flags.Error, ValueError) as error:
            raise InputError(str(error)) from error

    def _collect_values(
        self, arguments: list[str], parent_files: tuple[Path, ...] = ()
    ) -> dict[str, list[str]]:
        """Returns the distinct values of each flag that accumulates or must not repeat.

        They come from `arguments` or from one --flagfile, whichever has the flag last. `parent_files` are
        the flagfiles that are being read.
        """
        names = {*self._accumulating_names, *self._repeat_hints, "flagfile"}
        direct_values, final_values = dict[str, list[str]](), dict[str, list[str]]()
        remaining_arguments = itertools.takewhile(lambda argument: argument != "--", arguments)
        for argument in remaining_arguments:
            name, separator, value = argument.lstrip("-").partition("=")
            if not argument.startswith("-") or name not in names:
                continue
            value = value if separator else next(remaining_arguments, "")
            if name != "flagfile":
                texts = list(dict.fromkeys([*direct_values.get(name, ()), value]))
                final_values[name] = direct_values[name] = texts
            elif (path := Path(value).expanduser()).is_file() and path not in parent_files:
                lines = [line.strip() for line in path.read_text().splitlines()]
                final_values |= self._collect_values(lines, (*parent_files, path))
        return final_values

    def _print_help(self) -> None:
        settings = vars(self._config)
        logging_names = [flag.name for flag in self._logging_flags]
        flag_names = [
            name for name in self.values if name not in (*settings, *logging_names) and len(name) > 1
        ]
        print(self._usage, "flags:", *map(self._format_flag_help, flag_names), sep="\n")
        print(_wrap_help("--flagfile: A file with further flags, one per line."))
        visible_names = settings if self.values.helpfull else self._config.common()
        for title, names in self._config.by_part().items():
            if lines := [self._format_flag_help(name) for name in names if name in visible_names]:
                print(f"\nsettings{f' ({title})' if title else ''}:", *lines, sep="\n")
        if self.values.helpfull:
            lines = [_wrap_help(f"--{name}: {logs.FLAG_HELP[name]}") for name in logging_names]
            print("\nlogging:", *lines, sep="\n")
        else:
            hidden_count = len(settings.keys() - visible_names)
            hidden_text = f"{hidden_count} more settings and " if hidden_count else ""
            print(f"\n--helpfull lists {hidden_text}the logging flags.")

    def _format_flag_help(self, name: str) -> str:
        flag = self.values[name]
        description = str(flag.help).partition(";\n")[0]  # Drops absl's suffix about repeating a flag.
        if flag.default not in (None, []) and flag.default is not False:
            description += f" (default: {flag.default_as_str})"
        prefix = "[no]" if flag.default is True else ""
        return _wrap_help(f"--{prefix}{name}: {description}")


def _wrap_help(text: str) -> str:
    return flags.text_wrap(text, indent="      ", firstline_indent="  ")
