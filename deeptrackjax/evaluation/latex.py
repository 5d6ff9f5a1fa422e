"""Lays out a table in LaTeX, split into blocks of columns and rows that fit the page at a readable size."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},
        '"': r'\texttt{"}',
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
    }
)
# Widths are in characters and heights in lines, of \footnotesize on a page of the article class.
PAGE_WIDTH, PAGE_HEIGHT = 92, 48
COLUMN_GAP, RULES_HEIGHT = 2, 3
MAX_TEXT_WIDTH, MIN_HEADING_WIDTH = 32, 10
MAX_PENDING_FLOATS = 12  # LaTeX fails with "Too many unprocessed floats" if more are queued.
SHRINK_TO_LINE_WIDTH = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


class Span(NamedTuple):
    """A run of text in one font."""

    text: str
    is_bold: bool = False


class Cell(NamedTuple):
    """The formatted content of a table cell. A numeric cell is never wrapped."""

    spans: list[Span]
    is_numeric: bool

    @property
    def text(self) -> str:
        """The content without markup."""
        return "".join(span.text for span in self.spans)


class _Block(NamedTuple):
    """LaTeX source, with an estimate of its typeset size."""

    source: str
    height: int
    width: int = 0


def format_floats(title: str, header: list[str], rows: list[list[Cell]], notes: Sequence[str]) -> str:
    """Returns one or more `table` floats that share one table number.

    Args:
        title: The caption.
        header: The column headings, which every block repeats.
        rows: The cells. Every block repeats the first column.
        notes: Paragraphs below the last block.
    """
    labels, *columns = (
        _format_column(heading, [row[index] for row in rows], "r" if index else "l")
        for index, heading in enumerate(header)
    )
    label_width, *widths = (max(cell.width for cell in column) + COLUMN_GAP for column in (labels, *columns))
    blocks = [
        block
        for group in _partition_greedily(widths, PAGE_WIDTH - label_width)
        for block in _format_tabulars([labels, *columns[group]])
    ]
    blocks += [
        _Block(rf"{{\raggedright {_escape_text(note)}\par}}", math.ceil(len(note) / PAGE_WIDTH))
        for note in notes
    ]
    caption = _escape_text(title)
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for index, page in enumerate(_partition_greedily([block.height for block in blocks], PAGE_HEIGHT)):
        if index and index % MAX_PENDING_FLOATS == 0:
            lines += [r"\clearpage"]
        lines += [r"\begin{table}[htbp]"]
        if index:
            lines += [r"\addtocounter{table}{-1}", rf"\caption[]{{{caption} (continued)}}"]
        else:
            lines += [rf"\caption{{{caption}}}"]
        lines += [r"\centering\footnotesize\setlength{\tabcolsep}{4pt}"]
        lines += [rf"\medskip{block.source}" for block in blocks[page]]
        lines += [r"\end{table}"]
    return "\n".join([*lines, ""])


def _escape_text(text: str) -> str:
    # LaTeX would join two hyphens into a dash.
    return re.sub("-(?=-)", "-{}", " ".join(text.split()).translate(ESCAPES))


def _format_column(heading: str, cells: list[Cell], alignment: str) -> list[_Block]:
    """Returns the heading, wrapped to the width of the cells, and then the cells."""
    body = [
        _format_numbers(cell) if cell.is_numeric else _wrap_text(cell.text, MAX_TEXT_WIDTH, alignment, "t")
        for cell in cells
    ]
    longest_word = min(max(map(len, heading.split()), default=0), 2 * MIN_HEADING_WIDTH)
    width = max(MIN_HEADING_WIDTH, longest_word, *(block.width for block in body))
    return [_wrap_text(heading, width, alignment, "b"), *body]


def _format_numbers(cell: Cell) -> _Block:
    source = ""
    for text, is_bold in cell.spans:
        text = re.sub(r"-(?=\d)", "$-$", text.translate(ESCAPES))
        source += rf"\textbf{{{text}}}" if is_bold else text
    return _Block(source, 1, len(cell.text))


def _wrap_text(text: str, width: int, alignment: str, anchor: str) -> _Block:
    """Wraps `text` at `width` in a nested tabular, with `alignment` "l" or "r" and `anchor` "t" or "b"."""
    # A run's name has no spaces, so lines also break after punctuation, but not within a number.
    words = re.split(r"(?<=[-_ :/])|(?=\()|(?<=\.)(?=\D)", " ".join(text.split()))
    tokens = [
        word[start : start + MAX_TEXT_WIDTH]
        for word in words
        for start in range(0, len(word), MAX_TEXT_WIDTH)
    ]
    lines = ["".join(tokens[line]).strip() for line in _partition_greedily(list(map(len, tokens)), width)]
    source = (r"\\\quad " if alignment == "l" else r"\\").join(map(_escape_text, lines))
    if len(lines) > 1:
        source = rf"\begin{{tabular}}[{anchor}]{{@{{}}{alignment}@{{}}}}{source}\end{{tabular}}"
    return _Block(source, len(lines), max(map(len, lines)))


def _format_tabulars(columns: list[list[_Block]]) -> Iterator[_Block]:
    """Yields a `tabular` for each page of rows."""
    header, *rows = (
        _Block(" & ".join(cell.source for cell in row) + r" \\", max(cell.height for cell in row))
        for row in zip(*columns, strict=True)
    )
    opening = [SHRINK_TO_LINE_WIDTH, rf"\begin{{tabular}}{{l{'r' * (len(columns) - 1)}}}", r"\toprule"]
    fixed_height = header.height + RULES_HEIGHT
    for page in _partition_greedily([row.height for row in rows], PAGE_HEIGHT - fixed_height):
        lines = [*opening, header.source, r"\midrule", *(row.source for row in rows[page]), r"\bottomrule"]
        height = fixed_height + sum(row.height for row in rows[page])
        yield _Block("\n".join([*lines, r"\end{tabular}}\par"]), height)


def _partition_greedily(sizes: list[int], capacity: int) -> Iterator[slice]:
    """Yields consecutive slices of `sizes`, each with a sum of at most `capacity` or with a single item."""
    start, total = 0, 0
    for index, size in enumerate(sizes):
        if total and total + size > capacity:
            yield slice(start, index)
            start, total = index, 0
        total += size
    yield slice(start, None)
