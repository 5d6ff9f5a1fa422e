"""A run's definition, and the variants that presets, weights, losses and swept values make of it."""

import ast
import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from deeptrackjax.core import components, plugins
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.losses import Loss
from deeptrackjax.core.specs import COMPONENT_NAMES, TrackerSpec
from deeptrackjax.core.user_functions import get_name
from deeptrackjax.tracking import registry

DEFAULT = "default"  # In a list of presets, weights, losses or components, it selects the tracker's default.
MAX_VARIANTS = 100
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


@dataclasses.dataclass(frozen=True)
class Run:
    """A named tracker with its loss, weights and settings, which any process can resolve."""

    name: str
    tracker: str | TrackerSpec  # A built-in name, "module:name" or a spec.
    loss: str | Loss | None = None
    weights: str | None = None
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)  # And any components.
    # Further settings by sequence name, for a paper that tuned them for each sequence.
    per_sequence: Mapping[str, Mapping[str, object]] = dataclasses.field(default_factory=dict)
    seed: int = 0  # The first seed. Runs with the same seed get the same random numbers.

    def resolve_spec(self, sequence_name: str = "") -> TrackerSpec:
        """Returns the tracker's spec, with any settings for `sequence_name` applied."""
        settings = {**self.settings, **self.per_sequence.get(sequence_name, {})}
        return registry.resolve_spec(self.tracker, self.loss, self.weights, **settings)

    def __reduce__(self) -> tuple:
        """Uses cloudpickle, so that a worker can receive a closure or a function from a notebook."""
        with plugins.wrap_user_errors(f"cannot send {self.name} to a worker"):
            return _unpickle_run, tuple(map(cloudpickle.dumps, vars(self).values()))


class Sweep(NamedTuple):
    """The values to try for a setting, a function's argument or the seed."""

    name: str
    values: Sequence[Any]  # Each is the value itself, or its text.


def make_variant(
    run: Run,
    name: str | None = None,
    *,
    preset: str | None = None,
    weights: str | None = None,
    loss: str | Loss | None = None,
    settings: Mapping[str, object] | None = None,
    fixed_settings: Collection[str] = (),
) -> Run:
    """Returns a validated copy of `run` with changes. Every variant in a comparison or experiment is one.

    Args:
        run: The run to start from.
        name: The variant's name. By default it is `run.name` and the changes, as in "dlt-paper-leap_2".
        preset: A preset whose settings replace the run's, including its per-sequence values.
        weights: New weights.
        loss: A new loss; by default that of `preset`, if it has one.
        settings: New settings, applied in the same way after those of `preset`.
        fixed_settings: The names of settings that keep the value that they have in `run`.
    """
    spec, settings = registry.find_spec(run.tracker), settings or {}
    spec.configured(preset)  # Raises for an unknown preset.
    changes: dict[str, Any] = {**spec.presets.get(preset or "", {}), **settings}
    changes = {key: value for key, value in changes.items() if key not in fixed_settings}
    preset_loss = None if "loss" in vars(spec.config) else changes.pop("loss", None)
    if name is None:
        labels = [weights and Path(weights).name]
        labels += [f"{key}_{value}" for key, value in settings.items() if key in changes]
        labels = [preset, *(label and sanitize_name(label) for label in (*labels, format_value(loss)))]
        name = "-".join(filter(None, [run.name, *labels]))
    variant = dataclasses.replace(
        run,
        name=name,
        loss=(preset_loss or run.loss) if loss is None else loss,
        weights=run.weights if weights is None else weights,
        settings={**run.settings, **changes},
        per_sequence={
            sequence_name: {key: value for key, value in values.items() if key not in changes}
            for sequence_name, values in run.per_sequence.items()
        },
    )
    variant.resolve_spec()  # Raises for an invalid setting.
    return variant


def build_variants(
    trackers: Sequence[str | TrackerSpec],
    presets: Sequence[str | None] = (),
    weights: Sequence[str | None] = (),
    losses: Sequence[str | Loss | None] = (),
    settings: Mapping[str, object] | None = None,
    sweeps: Collection[Sweep] = (),
    seed: int = 0,
    component_values: Mapping[str, Sequence[object]] | None = None,
) -> list[Run]:
    """Returns a run for every combination of the arguments, named after the values that distinguish it.

    If there is only one combination, its baseline has the default for the last of these that is given:
    preset, weights, loss, optimizer, likelihood.

    Args:
        trackers: Built-in names, "module:name" or specs.
        presets: Preset names. Here and in the other lists, `DEFAULT` or None selects the tracker's default.
        weights: Paths or model names.
        losses: Built-in names, "module:function" with any arguments, or functions.
        settings: Settings for every run.
        sweeps: Further axes, each of which applies to the runs that have its parameter.
        seed: The seed of every run.
        component_values: The values of "optimizer" and "likelihood".
    """
    component_values = component_values or {}
    given = {"tracker": trackers, "preset": presets, "weights": weights, "loss": losses, **component_values}
    axes: dict[str, list[Any]] = {
        kind: [None if value == DEFAULT and kind != "tracker" else value for value in values or [None]]
        for kind, values in given.items()
    }
    if not sweeps and all(len(values) == 1 for values in axes.values()):
        for values in [values for values in list(axes.values())[1:] if values != [None]][-1:]:
            values.insert(0, None)
    label_axes = [_make_labels(kind, values) for kind, values in axes.items()]
    runs = []
    combinations = _list_combinations(axes, axes.values()), _list_combinations(axes, label_axes)
    for choice, labels in zip(*combinations, strict=True):
        default_loss = registry.resolve_spec(choice["tracker"], None, None, choice["preset"]).loss
        if labels["loss"] == DEFAULT and isinstance(default_loss, str):
            labels["loss"] = _strip_module(default_loss)
        run = Run(
            " ".join(filter(None, labels.values())), choice["tracker"], None, choice["weights"], seed=seed
        )
        loss = None if choice["loss"] == default_loss else choice["loss"]
        chosen = {kind: choice[kind] for kind in component_values if choice[kind] is not None}
        runs.append(
            make_variant(
                run, run.name, preset=choice["preset"], loss=loss, settings={**(settings or {}), **chosen}
            )
        )
        _check_variant_count(runs)
    for run in runs:
        _check_distinct_parameters(run.resolve_spec(), sweeps, [kind for kind in axes if len(axes[kind]) > 1])
    for sweep in sweeps:
        runs = _expand_sweep(runs, sweep)
        _check_variant_count(runs)
    if len(runs) < 2:
        raise InputError("there is nothing to compare: give --loss, two of --tracker, or --vary=SETTING=A,B")
    return _number_duplicate_names(runs)


def make_sweep(name: str, values: Any) -> Sweep:
    """Returns the sweep of `name` over an iterable of `values`, or over those in text like "A,B"."""
    if isinstance(values, str):
        items = [item.strip() for item in values.split(",")]
    else:
        items = list(itertools.islice(values, MAX_VARIANTS + 1)) if isinstance(values, Iterable) else []
    if not (name and 0 < len(items) <= MAX_VARIANTS) or "" in items:
        raise InputError(
            f"give a name and up to {MAX_VARIANTS} values, like rate=0.1,0.2, not {name}={values}"
        )
    # The text of a NumPy scalar is not a literal.
    return Sweep(name, [item.item() if isinstance(item, np.generic) else item for item in items])


def sanitize_name(text: str) -> str:
    """Returns `text` with a dot in place of each character that is unsafe in a directory name."""
    return re.sub(r"[^0-9A-Za-z_]", ".", text)


def format_value(value: object) -> str | None:
    """Returns the text that stands for a tracker, loss or component in a name or a file."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, TrackerSpec):
        return value.name
    if isinstance(value, functools.partial):
        return _format_call(get_name(value), value.keywords)
    return get_name(value) if callable(value) else "custom"


def list_parameters(spec: TrackerSpec) -> dict[str, object]:
    """Returns the value of each setting, and of each function's arguments under names like "loss.gamma"."""
    arguments = dict[str, object]()
    for kind, value in _get_functions(spec).items():
        if callable(function := components.resolve_function(kind, value)):
            values = components.list_arguments(kind, function)
            arguments |= {f"{kind}.{name}": value for name, value in values.items()}
    return {**arguments, **vars(spec.config)}


def find_parameter(parameters: Collection[str], name: str) -> str | None:
    """Returns the one of `parameters`, from `list_parameters`, that a user's `name` means, or None.

    A setting takes precedence over an argument of the same name, which is then written like loss.NAME.
    """
    matches = [name] if name in parameters else [item for item in parameters if item.endswith(f".{name}")]
    if len(matches) > 1:
        raise InputError(f"{name} is ambiguous: write {' or '.join(matches)}")
    return matches[0] if matches else None


def parse_value(parameter: str, value: object, current_value: object) -> object:
    """Returns a new `value` for one of `list_parameters`, parsed if it is text."""
    if not isinstance(value, str):
        return value
    if "." not in parameter:
        return _parse_setting(parameter, value, current_value)
    try:
        return ast.literal_eval(value)
    except (SyntaxError, ValueError, TypeError) as error:
        if isinstance(current_value, str):
            return value
        name = parameter.partition(".")[2]
        raise InputError(
            f'each value of {name} must be one literal, like 2, 1e-3, True or "text", not {value!r}'
        ) from error


def set_parameters(run: Run, name: str, values: Mapping[str, object]) -> Run:
    """Returns the variant `name` of `run`, with new `values` for some of `list_parameters`."""
    settings = {parameter: value for parameter, value in values.items() if "." not in parameter}
    functions: dict[str, Any] = {}
    for kind, function in _get_functions(run.resolve_spec()).items():
        prefix = f"{kind}."
        arguments = {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}
        if arguments and isinstance(function, str):
            reference, given_arguments = plugins.parse_call(function)
            functions[kind] = _format_call(reference, given_arguments | arguments)
        elif arguments:
            functions[kind] = functools.partial(function, **arguments)
    loss = functions.pop("loss", None)
    return make_variant(run, name, loss=loss, settings=settings | functions)


def _unpickle_run(*fields: bytes) -> Run:
    return Run(*map(_unpickle_field, fields))


# Cached, so that each task of a worker gets the same objects, and so the same compiled programs.
_unpickle_field = functools.lru_cache(maxsize=1024)(cloudpickle.loads)


def _get_functions(spec: TrackerSpec) -> dict[str, Any]:
    """Returns the loss and the components that `spec` has, by kind."""
    return {
        kind: value for kind, value in {"loss": spec.loss, **spec.components}.items() if value is not None
    }


def _expand_sweep(runs: list[Run], sweep: Sweep) -> list[Run]:
    """Replaces each of `runs` that has the parameter of `sweep` with one variant per value."""
    variants, is_used = [], False
    for run in runs:
        parameters = {**list_parameters(run.resolve_spec()), "seed": run.seed}
        if (parameter := find_parameter(parameters, sweep.name)) is None:
            variants.append(run)
            continue
        is_used = True
        for value in sweep.values:
            name = f"{run.name} {sweep.name}={value}".strip()
            if parameter != "seed":
                parsed_value = parse_value(parameter, value, parameters[parameter])
                variants.append(set_parameters(run, name, {parameter: parsed_value}))
            elif str(value).isdecimal() and int(value) < 2**32:
                variants.append(dataclasses.replace(run, name=name, seed=int(value)))
            else:
                raise InputError(f"a seed must be an integer from 0 to {2**32 - 1}, not {value}")
    if not is_used:
        names = ", ".join(parameters)
        raise InputError(f"no variant has a setting or argument {sweep.name!r}; try one of {names}")
    return variants


def _check_distinct_parameters(spec: TrackerSpec, sweeps: Collection[Sweep], named_kinds: list[str]) -> None:
    """Raises `InputError` if one of `sweeps` would replace a value that a variant's name reports."""
    origins = {
        f"{kind}.{argument}": f"in the {kind} {function}"
        for kind, function in _get_functions(spec).items()
        if kind in named_kinds
        for argument in (
            plugins.parse_call(function)[1]
            if isinstance(function, str)
            else getattr(function, "keywords", ())
        )
    }
    for name, values in sweeps:
        origin = f"as {name}={','.join(map(str, values))}"
        if parameter := find_parameter([*list_parameters(spec), "seed"], name):
            if parameter in origins:
                raise InputError(f"{name} is given both {origins[parameter]} and {origin}: give it once")
            origins[parameter] = origin


def _format_call(name: str, arguments: Mapping[str, object]) -> str:
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def _parse_setting(name: str, text: str, current_value: object) -> object:
    """Parses `text` as the type of `current_value`. A `+` separates the items of a list."""
    if isinstance(current_value, tuple):
        return tuple(_parse_setting(name, item, current_value[0]) for item in text.split("+"))
    value_type: type = type(current_value)
    try:
        return BOOLEANS[text.lower()] if value_type is bool else value_type(text)
    except (KeyError, ValueError) as error:
        raise InputError(f"{name} must be of type {value_type.__name__}, not {text!r}") from error


def _strip_module(reference: str) -> str:
    """Returns "f(a=1)" for "module:f(a=1)"."""
    return reference[plugins.parse_call(reference)[0].rfind(":") + 1 :]


def _list_combinations(names: Collection[str], axes: Iterable[list]) -> Iterator[dict[str, Any]]:
    return (dict(zip(names, combination, strict=True)) for combination in itertools.product(*axes))


def _make_labels(kind: str, values: list[object]) -> list[str]:
    """Returns a short label for each of `values`, unless that is ambiguous. A single value needs no label."""
    if len(values) == 1:
        return [""]
    shorten: Callable[[str], str] = {"preset": str, "weights": lambda path: Path(path).stem}.get(
        kind, _strip_module
    )
    texts = [format_value(value) or DEFAULT for value in values]
    labels = {text: shorten(text) if text in values else text for text in texts}
    label_counts = collections.Counter(labels.values())
    prefix = f"{kind}=" if kind in COMPONENT_NAMES else ""
    return [prefix + (labels[text] if label_counts[labels[text]] == 1 else text) for text in texts]


def _number_duplicate_names(runs: list[Run]) -> list[Run]:
    name_counts, numbered_runs = collections.Counter[str](), []
    for run in runs:
        name_counts[run.name] += 1
        suffix = f" #{name_counts[run.name]}" if name_counts[run.name] > 1 else ""
        numbered_runs.append(dataclasses.replace(run, name=run.name + suffix))
    return numbered_runs


def _check_variant_count(runs: list[Run]) -> None:
    if len(runs) > MAX_VARIANTS:
        raise InputError(f"these flags make more than {MAX_VARIANTS} variants, one for each combination")
