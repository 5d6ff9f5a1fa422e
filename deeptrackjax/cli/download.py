"""usage: deeptrackjax download otb DIR [flags]

Downloads OTB sequences into DIR: by default those in the papers' tables, which the experiments need.
Existing files in DIR are not modified. A broken transfer is resumed, and so is an interrupted command.
"""

from pathlib import Path

from deeptrackjax.cli import process
from deeptrackjax.cli.flags import Parser
from deeptrackjax.core.errors import InputError
from deeptrackjax.io import otb

SEQUENCE_GROUPS = {"papers": otb.PAPER_SEQUENCES, "all": otb.ALL_SEQUENCES}


def main(arguments: list[str]) -> None:
    """Downloads the requested sequences that DIR lacks."""
    parser = Parser(__doc__, "otb", "DIR")
    parser.add_flag(
        "list", "sequences", ["papers"], "Sequence names, papers for the papers' tables, or all for OTB-100."
    )
    parser.add_flag("string", "mirror", otb.BASE_URL, "The base URL under which each sequence is NAME.zip.")
    dataset, directory = parser.parse_arguments(arguments)
    parser.require_flags("sequences")
    if dataset.casefold() != "otb":
        raise InputError(
            f"only otb can be downloaded, not {dataset!r}: get other datasets from their authors"
        )
    if not (mirror := parser.values.mirror).casefold().startswith(("http://", "https://")):
        raise InputError(f"--mirror must start with http:// or https://, not {mirror!r}")
    if (root := Path(directory)).is_file():
        raise InputError(f"{root} is a file, not a directory")
    names = list(dict.fromkeys(name for value in parser.values.sequences for name in _expand_name(value)))
    from deeptrackjax.io import downloads

    downloaded_count = len(downloads.download_sequences(names, root, mirror, process.log_message))
    print(f"{root}: {downloaded_count} downloaded, {len(names) - downloaded_count} already present")


def _expand_name(value: str) -> tuple[str, ...]:
    """Returns the sequences that one value of --sequences refers to."""
    if name := otb.resolve_sequence_name(value):
        return (name,)
    if value.casefold() not in SEQUENCE_GROUPS:
        raise InputError(
            f"OTB has no sequence {value!r}; pass papers, all, or some of {', '.join(otb.ALL_SEQUENCES)}"
        )
    return SEQUENCE_GROUPS[value.casefold()]
