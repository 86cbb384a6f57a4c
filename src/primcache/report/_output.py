"""What the two commands share: the formats, and writing a report whole or not at all."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

import click

from primcache.report import Report

_Command = TypeVar("_Command", bound=Callable[..., Any])

_RENDERERS: dict[str, Callable[[Report], str]] = {
    "text": str,
    "json": lambda report: json.dumps(report.to_dict(), indent=2),
    "html": Report.to_html,
}


def output_options(command: _Command) -> _Command:
    """Add ``--format`` and ``--output``, passed as `format_name` and `output`."""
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
        default="text",
        show_default=True,
        help="Text for a terminal, JSON for programs, or one self-contained HTML page.",
    )(command)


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
        raise click.ClickException(f"could not write {output}: {error.strerror}") from error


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
        raise click.BadParameter(f"expected a file in a writable folder, but {folder} {state}")
    return path
