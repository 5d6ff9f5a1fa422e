"""Tables as Markdown, CSV and LaTeX."""

import csv
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

from deeptrackjax.evaluation import tables
from deeptrackjax.evaluation.tables import ResultTable

SPECIAL_TEXT = '=1+1 $x_{$ & 5% \\input{a} [b] *<c>~^|--`"'


@pytest.fixture
def table():
    rows = [
        {
            "@Run": "-1 ± 2",
            "Seeds": 2,
            **tables.summarize_seeds(("Deer", "auc"), np.array([0.89, 0.91])),
            **tables.summarize_seeds(("Deer", "error"), np.array([5.5, 7.5])),
            **tables.summarize_seeds("Fraction", np.array([0.37])),
        },
        {
            "@Run": SPECIAL_TEXT,
            "Seeds": 1,
            ("Deer", "auc"): 0.8,
            "Fraction": "too few",
            "Change": 0.01,
            ("Change", "low"): -0.02,
            ("Change", "high"): 0.04,
        },
    ]
    formats = {"auc": ".2f", "error": lambda value: f"{value:.1f}", "Fraction": ".0%", "Change": "+.3f"}
    return ResultTable("A <title>", pd.DataFrame(rows), formats, notes=["A *note*."])


def test_csv_has_one_number_per_field_and_escapes_formulas(table):
    assert list(csv.reader(tables.format_csv(table).splitlines())) == [
        ["'@Run", "Seeds", "Deer auc", "Deer auc sd", "Deer error", "Deer error sd", "Fraction"]
        + ["Change", "Change low", "Change high"],
        ["'-1 ± 2", "2", "0.90", "0.01", "6.5", "1.4", "0.37", "", "", ""],
        [f"'{SPECIAL_TEXT}", "1", "0.80", "", "", "", "too few", "0.010", "-0.020", "0.040"],
    ]


def test_markdown_joins_statistics_and_escapes_text(table):
    assert tables.format_markdown(table).splitlines() == [
        "### A &lt;title&gt;",
        "",
        "| @Run | Seeds | Deer | Fraction | Change |",
        "| --- | --- | --- | --- | --- |",
        "| -1 ± 2 | 2 | 0.90 ± 0.01 / 6.5 ± 1.4 | 37% |  |",
        r'| =1+1 $x\_{$ &amp; 5% \\input{a} \[b\] \*&lt;c&gt;~^\|--\`" | 1 | 0.80 / - | too few '
        "| +0.010 (-0.020 to +0.040) |",
        "",
        r"A \*note\*.",
    ]


def test_best_value_is_marked_per_metric_as_displayed():
    data = pd.DataFrame(
        [["a", 0.91, 0.1, 7.0, 1.01], ["b", 0.89, None, None, 1.02], ["c", 0.8, None, 6.0, 1.03]],
        columns=["Run", ("Deer", "auc"), ("Deer", "auc", "sd"), ("Deer", "error"), "Tied"],
    )
    table = ResultTable("", data, default_format=".1f", best={"auc": "max", "error": "min", "Tied": "max"})
    assert [line for line in tables.format_latex(table).splitlines() if " & 1.0" in line] == [
        r"a & \textbf{0.9} $\pm$ 0.1 / 7.0 & 1.0 \\",
        r"b & \textbf{0.9} / - & 1.0 \\",
        r"c & 0.8 / \textbf{6.0} & 1.0 \\",
    ]


def test_best_value_is_marked_within_rows():
    data = pd.DataFrame({"": ["Deer", "Bolt"], "a": [0.5, 0.1], "b": [0.4, -0.2], "c": [None, 0.3]})
    table = ResultTable("", data, default_format=".1f", best=dict.fromkeys("abc", "max"), best_within="row")
    assert [line for line in tables.format_latex(table).splitlines() if "textbf" in line] == [
        r"Deer & \textbf{0.5} & 0.4 &  \\",
        r"Bolt & 0.1 & $-$0.2 & \textbf{0.3} \\",
    ]


def make_large_tables():
    names = [f"{SPECIAL_TEXT} {'long-name-' * (index % 6)}{index}" for index in range(15)]
    keys = [(name, *levels) for name in names for levels in (["auc"], ["auc", "sd"], ["success"])]
    wide_data = pd.DataFrame([[name, *[-0.91, 0.01, 0.82] * 15] for name in names], columns=["", *keys])
    long_data = pd.DataFrame([[f"s{row}", *[row + 0.5] * 15] for row in range(150)], columns=["", *names])
    return (
        ResultTable(SPECIAL_TEXT, wide_data, default_format=".2f", notes=[SPECIAL_TEXT]),
        ResultTable("Long", long_data, default_format=".1f"),
    )


def test_latex_splits_a_large_table_without_losing_cells():
    source = tables.format_latex(make_large_tables()[1])
    assert source.count("(continued)") > 1 and r"\input" not in source
    assert all(source.count(f" {row}.5 ") == 15 for row in range(150))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("options", ["", "twocolumn"])
def test_large_tables_fit_the_page(tmp_path, options):
    body = "".join(map(tables.format_latex, make_large_tables()))
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass[{options}]{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}"
        f"\n{body}" + r"\typeout{tables: \thetable}\end{document}",
        encoding="utf-8",
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "Overfull" not in log and "too large" not in log and "tables: 2" in log
