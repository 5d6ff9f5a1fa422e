"""Generates docs/api.md and docs/settings.md from the package: `python docs/write_api.py`."""

import dataclasses
import textwrap
from pathlib import Path

import griffe

import deeptrackjax
from deeptrackjax.core.specs import TrackerSpec
from deeptrackjax.tracking.registry import BUILT_IN_TRACKERS

# The papers' four parts, then the modules for writing trackers. A name is listed only where it is first.
MODULES = (
    *("autoencoder", "losses", "optim", "particles"),
    *("core.tracker", "core.diagnostics", "core.specs", "core.losses", "core.candidates", "core.boxes"),
    *("core.views", "core.patches", "core.cues", "core.particles", "core.memory", "core.masks"),
    *("pretraining.autoencoder", "evaluation.contract", "evaluation.toolkits", "evaluation.scenes"),
)
# Trackers whose config extends another's. Only their additions and other defaults are listed.
BASE_TRACKERS = {"robust": "fast", "deeptrack-face": "deeptrack"}
NOTICE = "`python docs/write_api.py` generates this page from the source."


def list_documented_objects() -> dict[griffe.Module, list[griffe.Object]]:
    """Returns the public functions and classes of the reference, by module."""
    search_path = Path(deeptrackjax.__file__).parents[1]
    package = griffe.load("deeptrackjax", search_paths=[search_path], docstring_parser="google")
    top_level = [package[name].final_target for name in deeptrackjax.__all__]
    sections = {package: top_level}
    for name in MODULES:
        module, listed = package[name], [item for items in sections.values() for item in items]
        exports = [module[str(export)].final_target for export in module.exports or ()]
        members = exports or _list_public_members(module)
        if objects := [item for item in members if not (item.is_attribute or item in listed)]:
            sections[module] = objects
    return sections


def format_api_page() -> str:
    """Returns the API reference as Markdown."""
    blocks = ["# API reference", NOTICE]
    for module, objects in list_documented_objects().items():
        blocks += [f"## `{module.path}`", _format_docstring(module)]
        for item in objects:
            blocks += [f"### `{item.name}`", f"```py\n{_format_stub(item)}\n```", _format_docstring(item)]
    return "\n\n".join(blocks) + "\n"


def format_settings_page() -> str:
    """Returns the reference of the built-in trackers' settings as Markdown."""
    blocks = [
        "# Settings",
        "Each setting is a flag of the commands and a keyword argument of `make_tracker` and `track`.\n"
        f"A saved state loads only with its own values of those marked *.\n{NOTICE}",
    ]
    for name, spec in BUILT_IN_TRACKERS.items():
        base = BUILT_IN_TRACKERS.get(BASE_TRACKERS.get(name, ""))
        blocks += [f"## `{name}`", *([f"As for `{base.name}`, and:"] if base else [])]
        blocks.append(_format_settings_table(spec, vars(base.config) if base else {}))
        for preset, changes in () if base else spec.presets.items():
            values = ", ".join(f"`{key}={_format_value(value)}`" for key, value in changes.items())
            blocks.append(f"`--preset={preset}` sets {values}.")
    return "\n\n".join(blocks) + "\n"


def _format_settings_table(spec: TrackerSpec, inherited: dict[str, object]) -> str:
    fields = {field.name: field for field in dataclasses.fields(spec.config)}
    rows = ["| Group | Setting | Default | Meaning |", "|---|---|---|---|"]
    for group, names in spec.config.by_part().items():
        for name in names:
            if (value := getattr(spec.config, name)) != inherited.get(name):
                marker, help_text = "*" * (name in spec.config.binding()), fields[name].metadata["help"]
                choices = ", ".join(f"`{choice}`" for choice in fields[name].metadata["choices"])
                help_text = help_text.replace("|", "\\|") + (f" One of {choices}." if choices else "")
                rows.append(f"| {group} | `{name}`{marker} | `{_format_value(value)}` | {help_text} |")
                group = ""
    return "\n".join(rows)


def _format_value(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def _list_public_members(parent: griffe.Object) -> list[griffe.Object]:
    members = [member for member in parent.members.values() if not member.is_alias]
    return [member for member in members if member.name in ("__init__", "__call__") or member.name[0] != "_"]


def _format_stub(item: griffe.Object) -> str:
    """Returns a function's signature, or a class with its commented fields and its methods' docstrings."""
    source = item.module.lines
    lines = source[item.lineno - 1 : item.docstring.lineno - 1]
    for member in _list_public_members(item) if item.is_class else ():
        start = member.lineno - 1
        if member.docstring:
            lines += ["", *source[start : member.docstring.endlineno]]
        elif not source[start].startswith(" " * 8):  # A field, not an assignment in `__init__`.
            while source[start - 1].lstrip().startswith("#"):
                start -= 1
            lines += source[start : member.endlineno]
    return textwrap.dedent("\n".join(lines)).replace(":\n\n", ":\n", 1).removesuffix(":")


def _format_docstring(item: griffe.Object) -> str:
    blocks = []
    for section in item.docstring.parse("google", warnings=False):
        if section.kind is griffe.DocstringSectionKind.parameters:
            rows = (f"- `{entry.name}`: {' '.join(entry.description.split())}" for entry in section.value)
            blocks.append("\n".join(rows))
        elif section.kind is griffe.DocstringSectionKind.text:
            blocks.append(section.value)
        else:
            blocks.append(
                " ".join([f"{section.kind.value.capitalize()}:", *(e.description for e in section.value)])
            )
    return "\n\n".join(blocks)


PAGES = {"api.md": format_api_page, "settings.md": format_settings_page}

if __name__ == "__main__":
    for file_name, format_page in PAGES.items():
        Path(__file__).with_name(file_name).write_text(format_page(), encoding="utf-8")
