"""Tables of numbers, written as Markdown, CSV or LaTeX. Names from files and flags are escaped in each."""

import dataclasses
import html
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from deeptrackjax.evaluation import latex
from deeptrackjax.evaluation.latex import Cell, Span
from deeptrackjax.io import output_files

NumberFormat = str | Callable[[float], str]  # A format spec such as ".3f", "+.3f" or ".0%", or a function.
ColumnKey = str | tuple[str, ...]
STATISTICS = "sd", "low", "high"
SUFFIXES = ".md", ".csv", ".tex"


@dataclasses.dataclass(frozen=True)
class ResultTable:
    """A DataFrame, and how to display it.

    Attributes:
        title: The caption.
        data: Numbers and strings, with NaN or None for a missing value. The first column labels the rows,
            and the index is ignored. A column's key is `heading` or `(heading, metric)`, optionally followed
            by "sd", "low" or "high". Adjacent columns with one heading are displayed in one cell, as in
            `0.90 ± 0.01 / 6.5 (6.1 to 7.0)`. CSV keeps them apart, as in `Deer auc sd`.
        formats: The number format, by metric or heading.
        default_format: The format of the other columns, except those of an integer dtype.
        best: Whether the "max" or the "min" is best, by metric or heading. The best values are bold in LaTeX
            and HTML. Values that are displayed alike tie, and a tie of all values marks none.
        best_within: Whether the best value is chosen within each "column" or each "row".
        notes: Paragraphs below the table.
        na_rep: The text of a cell without any value. CSV leaves it empty.
    """

    title: str
    data: pd.DataFrame
    formats: Mapping[str, NumberFormat] = dataclasses.field(default_factory=dict)
    default_format: NumberFormat = ".3f"
    best: Mapping[str, str] = dataclasses.field(default_factory=dict)
    best_within: Literal["column", "row"] = "column"
    notes: Sequence[str] = ()
    na_rep: str = ""


class _Metric(NamedTuple):
    """The columns that describe one quantity under one heading."""

    heading: str
    name: str
    columns: dict[str, list[Any]]  # By statistic. The values themselves are under "".
    number_format: NumberFormat
    best: str | None

    def format_value(self, row: int, statistic: str = "") -> str:
        value = self.columns[statistic][row] if statistic in self.columns else None
        return _format_value(value, self.number_format)


def summarize_seeds(key: ColumnKey, values: np.ndarray) -> dict[ColumnKey, float]:
    """Returns a row's entries for per-seed `values`: the mean at `key`, and the sample standard deviation."""
    sd_key = (key, "sd") if isinstance(key, str) else (*key, "sd")
    return {key: values.mean(), sd_key: values.std(ddof=1) if len(values) > 1 else np.nan}


def write_table(table: ResultTable, stem: Path) -> None:
    """Writes `table` to the path `stem` plus each of .md, .csv and .tex."""
    for suffix, format_table in zip(SUFFIXES, (format_markdown, format_csv, format_latex), strict=True):
        output_files.write_text(stem.with_name(stem.name + suffix), format_table(table))


def format_markdown(table: ResultTable) -> str:
    """Returns the table in Markdown, with its title as a heading."""

    def escape_markdown(text: str) -> str:
        return re.sub(r"([\\`*_\[\]|])", r"\\\1", html.escape(" ".join(text.split()), quote=False))

    header, rows = format_cells(table)
    texts = [header, ["---"] * len(header), *([cell.text for cell in row] for row in rows)]
    body = "\n".join(f"| {' | '.join(map(escape_markdown, row))} |" for row in texts)
    return (
        "\n\n".join([f"### {escape_markdown(table.title)}", body, *map(escape_markdown, table.notes)]) + "\n"
    )


def format_csv(table: ResultTable) -> str:
    """Returns the table as CSV, with one number per field, rounded as it is displayed."""
    header, columns = [], []
    for group in _group_columns(table):
        for metric in group:
            for statistic, values in metric.columns.items():
                words = metric.heading, metric.name if len(group) > 1 else "", statistic
                header.append(_escape_csv_formula(" ".join(filter(None, words))))
                columns.append([_format_csv_field(value, metric.number_format) for value in values])
    return pd.DataFrame(zip(*columns, strict=True), columns=header).to_csv(index=False, lineterminator="\n")


def format_latex(table: ResultTable) -> str:
    """Returns the table as LaTeX floats in the style of booktabs, split to fit the page."""
    return latex.format_floats(table.title, *format_cells(table), table.notes)


def format_cells(table: ResultTable) -> tuple[list[str], list[list[Cell]]]:
    """Returns the headings and the rows of cells that Markdown, LaTeX and HTML display."""
    groups = _group_columns(table)
    best = set(_find_best(table, [metric for group in groups for metric in group]))

    def format_cell(group: list[_Metric], row: int) -> Cell:
        if not any(metric.format_value(row) for metric in group):
            return Cell([Span(table.na_rep)], is_numeric=False)
        spans = []
        for metric in group:
            sd, low, high = (metric.format_value(row, statistic) for statistic in STATISTICS)
            spans += [
                Span(metric.format_value(row) or "-", (metric.heading, metric.name, row) in best),
                Span((f" ± {sd}" if sd else "") + (f" ({low} to {high})" if low else "")),
                Span(" / "),
            ]
        return Cell(spans[:-1], not any(isinstance(metric.columns[""][row], str) for metric in group))

    rows = [[format_cell(group, row) for group in groups] for row in range(len(table.data))]
    return [group[0].heading for group in groups], rows


def _group_columns(table: ResultTable) -> list[list[_Metric]]:
    """Returns the metrics under each heading. A statistic that no row has is omitted."""
    metrics: list[_Metric] = []
    for key, column in table.data.items():
        heading, *levels = key if isinstance(key, tuple) else (key,)
        if levels and levels[-1] in STATISTICS:
            if column.notna().any():
                metrics[-1].columns[levels[-1]] = column.tolist()
            continue
        name = levels[0] if levels else ""
        default_format = "d" if pd.api.types.is_integer_dtype(column) else table.default_format
        number_format = table.formats.get(name, table.formats.get(heading, default_format))
        best = table.best.get(name, table.best.get(heading))
        metrics.append(_Metric(heading, name, {"": column.tolist()}, number_format, best))
    labels, *metrics = metrics
    groups = itertools.groupby(metrics, lambda metric: metric.heading)
    return [[labels], *(list(group) for _, group in groups)]


def _find_best(table: ResultTable, metrics: list[_Metric]) -> Iterator[tuple[str, str, int]]:
    """Yields the heading, metric name and row index of each best value."""
    columns = [[(metric, row) for row in range(len(table.data))] for metric in metrics if metric.best]
    for entries in columns if table.best_within == "column" else zip(*columns, strict=True):
        candidates = [(metric, row) for metric, row in entries if _is_number(metric.columns[""][row])]
        if len({metric.format_value(row) for metric, row in candidates}) > 1:
            select = max if candidates[0][0].best == "max" else min
            best_metric, best_row = select(candidates, key=lambda entry: entry[0].columns[""][entry[1]])
            for metric, row in candidates:
                if metric.format_value(row) == best_metric.format_value(best_row):
                    yield metric.heading, metric.name, row


def _is_number(value: Any) -> bool:
    return not isinstance(value, str) and pd.notna(value)


def _format_value(value: Any, number_format: NumberFormat) -> str:
    if not _is_number(value):
        return value if isinstance(value, str) else ""
    return number_format(value) if callable(number_format) else format(value, number_format)


def _format_csv_field(value: Any, number_format: NumberFormat) -> str:
    if isinstance(value, str):
        return _escape_csv_formula(value)
    if isinstance(number_format, str):  # A percentage is written as a fraction of the same precision.
        number_format = re.sub(r"\.(\d+)%$", lambda match: f".{int(match[1]) + 2}f", number_format)
    return _format_value(value, number_format).removeprefix("+")


def _escape_csv_formula(text: str) -> str:
    """Prefixes a quote to text that a spreadsheet would evaluate."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
