"""What the two commands share: the formats, the gate, and writing a report whole or not at all."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, TypeVar

import click

from primcache.report import Report
from primcache.report._analyse.finding import KINDS
from primcache.report._protect import reason_to_keep
from primcache.report._render.wording import printable

_Command = TypeVar("_Command", bound=Callable[..., Any])

_RENDERERS: dict[str, Callable[[Report], str]] = {
    "text": str,
    "json": lambda report: json.dumps(report.to_dict(), indent=2),
    "html": Report.to_html,
}
_FORMATS_BY_SUFFIX = {".json": "json", ".html": "html", ".htm": "html"}
_ANY = "any"


def output_options(command: _Command) -> _Command:
    """Add ``--format``, ``--output`` and ``--fail-on``: `format_name`, `output` and `fail_on`."""
    command = click.option(
        "--fail-on",
        multiple=True,
        metavar="KIND,...",
        callback=_parse_kinds,
        help=f"Exit with 1 if the report has a finding of one of these kinds, or of {_ANY} kind.",
    )(command)
    command = click.option(
        "--output",
        "-o",
        type=click.Path(dir_okay=False, writable=True, readable=False, path_type=Path),
        callback=_check_folder,
        help="Write the report to this file.",
    )(command)
    return click.option(
        "--format",
        "format_name",
        type=click.Choice(list(_RENDERERS)),
        help="Text for a terminal, JSON for programs, or one self-contained HTML page. By default, "
        "what the name of --output ends in, or else text.",
    )(command)


def format_of(format_name: str | None, output: Path | None) -> str:
    return format_name or _FORMATS_BY_SUFFIX.get(output.suffix.lower() if output else "", "text")


def refuse_to_replace(output: Path | None, inputs: Iterable[str | int]) -> None:
    """Raises if `output` is a log, or one of `inputs`, which are paths or file descriptors."""
    if output and not _is_special(output) and (reason := reason_to_keep(output, inputs)):
        raise click.UsageError(
            printable(
                "expected --output to differ from every LOG and every input, but "
                f"{output} is {reason}. It was left as it is."
            )
        )


def gate(figures: dict[str, Any], fail_on: frozenset[str]) -> None:
    """Raises if the report has a finding of one of these kinds."""
    kinds = (finding["kind"] for finding in figures["findings"])
    if found := list(dict.fromkeys(kind for kind in kinds if {kind, _ANY} & fail_on)):
        raise click.ClickException(
            printable(
                f"expected no finding of --fail-on {','.join(sorted(fail_on))}, "
                f"got {', '.join(found)}"
            )
        )


def write_report(report: Report, format_name: str, output: Path | None, stream: IO[bytes]) -> None:
    """Write to `output`, or else to `stream`. If that fails, an earlier file stays as it was."""
    content = (_RENDERERS[format_name](report) + "\n").encode()
    if output is None:
        stream.write(content)
        stream.flush()
        return
    try:
        if _is_special(output):
            with output.open("ab") as device:
                device.write(content)
        else:
            _replace(output.resolve(), content)
    except OSError as error:
        message = printable(f"could not write {output}: {error.strerror}")
        raise click.ClickException(message) from error


def _is_special(path: Path) -> bool:
    """Devices, pipes and names such as /dev/stdout must be written to, never replaced."""
    return path.exists() and (not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd")))


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f".primcache-{os.getpid()}.tmp")
    try:
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _check_folder(
    context: click.Context, option: click.Parameter, path: Path | None
) -> Path | None:
    """Refuse before the work is done, which for ``run`` may take hours."""
    if path is None or str(path) == "-":
        return None
    folder = path.resolve().parent
    if not _is_special(path) and not (folder.is_dir() and os.access(folder, os.W_OK)):
        state = "is not writable" if folder.is_dir() else "is not a folder"
        message = f"expected a file in a writable folder, but {folder} {state}"
        raise click.BadParameter(printable(message))
    return path


def _parse_kinds(
    context: click.Context, option: click.Parameter, lists: tuple[str, ...]
) -> frozenset[str]:
    """A misspelt kind would make a gate that never closes."""
    choice = click.Choice([*KINDS, _ANY])
    kinds = (kind.strip() for each in lists for kind in each.split(","))
    return frozenset(choice.convert(kind, option, context) for kind in kinds)
