"""``primcache check``: judge a candidate's accuracy on one model."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator
from typing import IO, Any

import click

from primcache.observe.text import printable

_HUB_PREFIX = "hf:"


@click.command()
@click.argument("target")
@click.option(
    "--candidate",
    default="optimize",
    show_default=True,
    metavar="optimize|compile|MODULE:FUNCTION",
    help="primcache.optimize, the compile backend, or a function from a model to a callable.",
)
@click.option("--training", is_flag=True, help="Run in train mode; judge loss and gradients too.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="Cast the model and its inputs.",
)
@click.option(
    "--autocast",
    type=click.Choice(["bfloat16", "float16"]),
    help="Run the forward pass under torch.autocast.",
)
@click.option(
    "--precision",
    type=click.Choice(["bfloat16", "int8"]),
    help="Ask the candidate for this precision, and name the layers that lose the most.",
)
@click.option("--freeze", is_flag=True, help="As optimize(freeze=True).")
@click.option("--compile", is_flag=True, help="As optimize(compile=True).")
@click.option("--skip-padding", is_flag=True, help="As optimize(skip_padding=True).")
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave these modules alone.")
@click.option(
    "--texts",
    type=click.File("rb"),
    help="Judge an hf: model on this file's texts, one on each line; - is standard input.",
)
@click.option("--tolerances", metavar="MODULE:NAME", help="A list of accuracy.Tolerance.")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
    help="A table for a terminal, or JSON for programs.",
)
def check(
    target: str,
    candidate: str,
    training: bool,
    dtype: str | None,
    autocast: str | None,
    texts: IO[bytes] | None,
    tolerances: str | None,
    format_name: str,
    **flags: Any,
) -> None:
    """Compare a candidate with eager and with float64 on one model.

    TARGET is MODULE:FACTORY, a function that returns (model, inputs), or hf:NAME, a Hugging Face
    model that gets --texts or generated inputs. Modules are looked for in the current directory
    first.

    Exits with 1 unless the status is "pass", and with 2 if an argument can't be used.
    """
    # A flag that is left out leaves an optimised model its own option.
    options = {name: value for name, value in flags.items() if value}
    lines = _lines_of(texts) if texts else None
    # What the user's code prints must not end up inside the JSON.
    with _current_directory_on_path(), contextlib.redirect_stdout(sys.stderr):
        function = _candidate(candidate)
        table = _resolve(tolerances, "--tolerances", "MODULE:NAME") if tolerances else ()
        model, batches = _subject(target, training, lines)

        import torch

        from primcache.accuracy._check import check_batches

        if function is _compiled:
            function = functools.partial(_compiled, precision=options.get("precision"))
        cast, mixed = (getattr(torch, name) if name else None for name in (dtype, autocast))
        try:
            result = check_batches(model, batches, function, training, cast, mixed, table, options)
        except (TypeError, ValueError) as error:
            raise click.UsageError(printable(str(error))) from error
    if result.exception:
        for line in "".join(traceback.format_exception(result.exception)).splitlines():
            click.echo(printable(line), err=True)
    click.echo(json.dumps(result.to_dict(), indent=2) if format_name == "json" else str(result))
    sys.exit(0 if result else 1)


def _lines_of(file: IO[bytes]) -> list[str]:
    data = file.read()
    with _blamed_on("--texts", "decode it, as UTF-8 or by its byte-order mark"):
        text = data.decode(json.detect_encoding(data))
    # Not `splitlines`, which would also part a text at a form feed or a Unicode separator.
    if lines := [line for line in re.split(r"[\r\n]", text) if line.strip()]:
        return lines
    raise click.BadParameter("expected one text on each line, got none", param_hint="--texts")


@contextlib.contextmanager
def _current_directory_on_path() -> Iterator[None]:
    directory = os.getcwd()
    sys.path.insert(0, directory)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            sys.path.remove(directory)


@contextlib.contextmanager
def _blamed_on(argument: str, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = f"could not {action}: {type(error).__name__}: {error}"
        raise click.BadParameter(printable(message), param_hint=argument) from error


def _resolve(reference: str, argument: str, expected: str) -> Any:
    module, _, name = reference.partition(":")
    if not (module and name):
        raise click.BadParameter(f"expected {expected}, got {reference!r}", param_hint=argument)
    with _blamed_on(argument, f"import {reference}"):
        return pkgutil.resolve_name(f"{module.removesuffix('.py').replace('/', '.')}:{name}")


def _candidate(name: str) -> Any:
    built_in = {"optimize": "primcache:optimize", "compile": f"{__name__}:_compiled"}
    return _resolve(built_in.get(name, name), "--candidate", "optimize, compile or MODULE:FUNCTION")


def _compiled(model: Any, precision: str | None) -> Any:
    import torch

    from primcache.models.backend import compile_graph
    from primcache.models.optimization import options_of

    # An optimised model has the precision already, and its excluded layers must not get it.
    options: Any = {"precision": precision} if precision and not options_of(model) else None
    return torch.compile(model, backend=compile_graph, dynamic=True, options=options)


def _subject(target: str, training: bool, texts: list[str] | None) -> tuple[Any, list[Any]]:
    """The model, and the inputs of each call."""
    if target.startswith(_HUB_PREFIX) and (name := target.removeprefix(_HUB_PREFIX)):
        with _blamed_on("TARGET", "import transformers (pip install 'transformers>=5')"):
            pkgutil.resolve_name("transformers")
        from primcache.accuracy._hub import batches_of, inputs_for, load

        with _blamed_on("TARGET", f"load {name}"):
            model = load(name)
            if texts is None:
                return model, [inputs_for(model, training=training)]
        with _blamed_on("--texts", f"tokenize them for {name}"):
            return model, batches_of(texts, name, model, training=training)
    if texts is not None:
        message = f"expected a TARGET of the form hf:NAME, which has a tokenizer, got {target!r}"
        raise click.BadParameter(message, param_hint="--texts")
    factory = _resolve(target, "TARGET", "MODULE:FACTORY or hf:NAME")

    import torch

    from primcache.accuracy._randomness import seeded

    # Seeded, so that a model with random weights gets the same verdict every time.
    with _blamed_on("TARGET", f"call {target}"), seeded(torch.device("cpu")):
        made = factory()
    if not (isinstance(made, tuple | list) and len(made) == 2):
        found = f"{len(made)} values" if isinstance(made, tuple | list) else type(made).__name__
        message = f"expected {target} to return (model, inputs), got {found}"
        raise click.BadParameter(message, param_hint="TARGET")
    return made[0], [made[1]]
