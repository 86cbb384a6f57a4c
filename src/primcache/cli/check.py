"""``primcache check``: judge a candidate's accuracy on one model."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import click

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
    precision: Any,
    tolerances: str | None,
    format_name: str,
) -> None:
    """Compare a candidate with eager and with float64 on one model.

    TARGET is MODULE:FACTORY, a function that returns (model, inputs), or hf:NAME, a Hugging Face
    model that gets generated inputs. Modules are looked for in the current directory first.

    Exits with 1 unless the status is "pass", and with 2 if an argument can't be used.
    """
    # What the user's code prints must not end up inside the JSON.
    with _current_directory_on_path(), contextlib.redirect_stdout(sys.stderr):
        function = _candidate(candidate)
        if function is _compiled:
            function = functools.partial(_compiled, precision=precision)
        table = _resolve(tolerances, "--tolerances", "MODULE:NAME") if tolerances else ()
        model, inputs = _subject(target, training)

        import torch

        from primcache import accuracy

        cast, mixed = (getattr(torch, name) if name else None for name in (dtype, autocast))
        try:
            result = accuracy.check(
                model, inputs, function, training, cast, mixed, table, precision
            )
        except (TypeError, ValueError) as error:
            raise click.UsageError(str(error)) from error
    if result.exception:
        traceback.print_exception(result.exception)
    click.echo(json.dumps(result.to_dict(), indent=2) if format_name == "json" else str(result))
    sys.exit(0 if result else 1)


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
        raise click.BadParameter(message, param_hint=argument) from error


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

    options: Any = {"precision": precision} if precision else None
    return torch.compile(model, backend=compile_graph, dynamic=True, options=options)


def _subject(target: str, training: bool) -> tuple[Any, Any]:
    if target.startswith(_HUB_PREFIX) and (name := target.removeprefix(_HUB_PREFIX)):
        with _blamed_on("TARGET", "import transformers (pip install 'transformers>=5')"):
            pkgutil.resolve_name("transformers")
        from primcache.accuracy._hub import load

        with _blamed_on("TARGET", f"load {name}"):
            return load(name, training=training)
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
    return made[0], made[1]
