"""The parameters that `tune` searches, each with a range or a list of choices."""

import inspect
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from deeptrackjax.core.errors import InputError
from deeptrackjax.evaluation import variants
from deeptrackjax.evaluation.variants import Run

# By dimension name, a number in its range or the index of one of its choices.
Point = dict[str, Any]
RANGE_OPTIONS = ("log", "int")
MAX_MAGNITUDE = 1e38  # Of a range's end, since values are traced as float32.


class Dimension(NamedTuple):
    """One searched parameter."""

    name: str  # As the user wrote it.
    parameter: str  # A key of `variants.list_parameters`.
    default: Any  # Its value in the run that the search starts from.
    distribution: FloatDistribution | IntDistribution | CategoricalDistribution
    choices: list[Any]  # Empty for a range.

    def get_value(self, coordinate: Any) -> Any:
        """Returns the parameter's value at the `coordinate` of a `Point`."""
        return self.choices[coordinate] if self.choices else coordinate

    def get_default_coordinate(self) -> Any:
        """Returns the coordinate of `default`, or None if the dimension does not contain it."""
        if isinstance(self.distribution, CategoricalDistribution):
            return self.choices.index(self.default) if self.default in self.choices else None
        value_types = int if isinstance(self.distribution, IntDistribution) else (int, float)
        is_number = isinstance(self.default, value_types)
        return (
            self.default
            if is_number and self.distribution.low <= self.default <= self.distribution.high
            else None
        )

    def get_center(self) -> Any:
        """Returns the middle of the range on its scale, or the first choice."""
        if isinstance(self.distribution, CategoricalDistribution):
            return self.choices[0]
        low, high = self.list_extremes()
        center = math.sqrt(low * high) if self.distribution.log else (low + high) / 2
        return round(center) if isinstance(self.distribution, IntDistribution) else center

    def list_extremes(self) -> list[Any]:
        """Returns the coordinates of the range's ends, or of every choice."""
        if isinstance(self.distribution, CategoricalDistribution):
            return list(self.distribution.choices)
        return [self.distribution.low, self.distribution.high]

    def make_record(self) -> dict[str, Any]:
        """Returns the range or the choices as JSON values."""
        if isinstance(self.distribution, CategoricalDistribution):
            return {"choices": self.choices}
        low, high = self.list_extremes()
        is_integer = isinstance(self.distribution, IntDistribution)
        return {"low": low, "high": high, "log": self.distribution.log, "int": is_integer}


class SearchSpace(NamedTuple):
    """A run, and the dimensions along which it is varied."""

    run: Run
    dimensions: list[Dimension]

    def get_values(self, point: Point | None) -> dict[str, Any]:
        """Returns each parameter's value at `point` by name. None is the point of the defaults."""
        return {
            item.name: item.default if point is None else item.get_value(point[item.name])
            for item in self.dimensions
        }

    def get_default_point(self) -> Point | None:
        """Returns the point of the defaults, or None if they are outside the space."""
        point = {item.name: item.get_default_coordinate() for item in self.dimensions}
        return None if None in point.values() else point

    def make_run(self, name: str, point: Point | None) -> Run:
        """Returns the run at `point`. A parameter that `point` lacks keeps its default."""
        values = {
            item.parameter: item.get_value(point[item.name])
            for item in self.dimensions
            if point and item.name in point
        }
        return variants.set_parameters(self.run, name, values)

    def list_grid(self, max_count: int) -> list[Point]:
        """Returns every point if there are only choices, with at most `max_count` combinations."""
        if not 0 < math.prod(len(item.choices) for item in self.dimensions) <= max_count:
            return []
        names = [item.name for item in self.dimensions]
        combinations = itertools.product(*(item.list_extremes() for item in self.dimensions))
        return [dict(zip(names, combination, strict=True)) for combination in combinations]

    def make_extreme_runs(self) -> Iterator[Run]:
        """Yields a run for each range's end and each choice, with the other parameters at their defaults."""
        for item in self.dimensions:
            yield from (self.make_run(item.name, {item.name: value}) for value in item.list_extremes())


def make_space(run: Run, space: Mapping[str, Any]) -> SearchSpace:
    """Validates the `space` argument of `tune` for the tracker and functions of `run`."""
    if not isinstance(space, Mapping) or not space:
        raise InputError(
            f'space must map names to ranges, like {{"rate": (0.01, 0.2, "log")}}, not {space!r}'
        )
    parameters, dimensions = variants.list_parameters(run.resolve_spec()), dict[str, Dimension]()
    for name, domain in space.items():
        if (parameter := variants.find_parameter(parameters, name)) is None:
            raise InputError(f"there is no setting or argument {name!r}; try one of {', '.join(parameters)}")
        if parameter in dimensions:
            raise InputError(f"{parameter} is given both as {dimensions[parameter].name} and as {name}")
        dimensions[parameter] = _make_dimension(name, parameter, parameters[parameter], domain)
    # An argument that has no default, such as the `learning_rate` of "optax:adam", starts from its center.
    centers = {
        key: item.get_center() for key, item in dimensions.items() if item.default is inspect.Parameter.empty
    }
    search_space = SearchSpace(
        variants.set_parameters(run, run.name, centers),
        [item._replace(default=centers.get(key, item.default)) for key, item in dimensions.items()],
    )
    list(search_space.make_extreme_runs())  # Raises for a value beyond a setting's limits.
    return search_space


def _make_dimension(name: str, parameter: str, default: Any, domain: Any) -> Dimension:
    default = default.item() if getattr(default, "shape", None) == () else default
    if isinstance(domain, str) and ":" in domain and "," not in domain:
        domain = tuple(domain.split(":"))
    if isinstance(domain, tuple):
        return Dimension(
            name, parameter, default, _parse_range(name, "." not in parameter, default, domain), []
        )
    if len(values := variants.make_sweep(name, domain).values) < 2:
        raise InputError(
            f"give {name} a range, like 0:3 or 0.01:0.2:log, or two or more choices, not {domain!r}"
        )
    choices = [variants.parse_value(parameter, value, default) for value in values]
    try:
        choices = list({json.dumps(value, allow_nan=False): value for value in choices}.values())
    except (TypeError, ValueError) as error:
        raise InputError(
            f"each choice of {name} must be a finite number, a boolean or text: {error}"
        ) from error
    return Dimension(name, parameter, default, CategoricalDistribution(range(len(choices))), choices)


def _parse_range(
    name: str, is_setting: bool, default: Any, items: tuple
) -> FloatDistribution | IntDistribution:
    prefix, options = f"the range {name}={':'.join(map(str, items))}", items[2:]
    try:
        low, high = map(float, items[:2])
    except (TypeError, ValueError) as error:
        raise InputError(f"{prefix} must begin with two numbers, like 0:3") from error
    # An argument whose default is an integer is usually real, as in "gamma=2".
    is_integer, is_log = "int" in options or (is_setting and type(default) is int), "log" in options
    for is_satisfied, rule in [
        (all(option in RANGE_OPTIONS for option in options), "may end only with log or int"),
        (
            not isinstance(default, bool | str | tuple),
            f"needs a number, but {name} is {default!r}: give choices",
        ),
        (-MAX_MAGNITUDE <= low < high <= MAX_MAGNITUDE, "must be finite, with LOW below HIGH"),
        (low > 0 or not is_log, "must be above 0 for log"),
        (not is_integer or (low.is_integer() and high.is_integer()), "must have integer ends"),
    ]:
        if not is_satisfied:
            raise InputError(f"{prefix} {rule}")
    return (
        IntDistribution(int(low), int(high), is_log) if is_integer else FloatDistribution(low, high, is_log)
    )
