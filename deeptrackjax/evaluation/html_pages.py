"""Renders the HTML templates in `templates/`. Every inserted value is escaped."""

import base64
import mimetypes
from pathlib import Path

import jinja2

from deeptrackjax.io import output_files

INDEX_NAME = "index.html"


def write_page(directory: Path, command: str, title: str, **variables: object) -> None:
    """Writes index.html in `directory` from the template of `command`, with `title` and `variables`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("deeptrackjax.evaluation"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["data_uri"] = _encode_data_uri
    page = environment.get_template(f"{command}.html").render(command=command, title=title, **variables)
    output_files.write_text(directory / INDEX_NAME, page)


def _encode_data_uri(path: Path) -> str:
    return f"data:{mimetypes.guess_type(path)[0]};base64,{base64.b64encode(path.read_bytes()).decode()}"
