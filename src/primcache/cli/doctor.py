"""``primcache doctor``."""

from __future__ import annotations

from typing import Any

import click

from primcache.cli import cpus


@click.command()
def doctor() -> None:
    """Show the library, ISA, CPU limits, threads and kernels in use, and try a softmax on them.

    Exits with 1 if operators would not run in oneDNN.
    """
    import torch

    import primcache

    try:
        from primcache.core import library, native, settings
        from primcache.core.dtypes import FLOATS
        from primcache.kernels import routing
        from primcache.pytorch import control as control  # applies the settings

        onednn = library.loaded()
    except (ImportError, RuntimeError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    if onednn is None:
        raise click.ClickException(f"no usable oneDNN library. {library.HOW_TO_GET_ONE}")

    scores = torch.randn(64, 256)
    with primcache.override(route="onednn", strict=False), primcache.record() as recording:
        is_right = torch.allclose(primcache.softmax(scores), scores.softmax(-1))
    (event,) = recording.events
    dtypes = (
        f"{dtype} {'in oneDNN' if library.runs(dtype) else 'in our kernels'}" for dtype in FLOATS
    )
    verdict = "matches" if is_right else "DIFFERS from"
    config = settings.current()
    limits = cpus.limits()
    facts = {
        "primcache": primcache.__version__,
        "torch": torch.__version__,
        "library": f"oneDNN {onednn.version}, OpenMP, {onednn.path}",
        "ISA": onednn.isa,
        "own kernels": f"{routing.isa()}, in float32, bfloat16 and float16",
        "features": ", ".join(sorted(routing.features())) or "none",
        "threads": torch.get_num_threads(),
        "CPUs": limits,
        "advice": limits.advice(torch.get_num_threads()),
        "workers": "any start method; a forked one has 1 thread until torch.set_num_threads",
        "dtypes": ", ".join([*dtypes, "float64 falls back"]),
        **_kernels(),
        "oneDNN cache": f"{native.onednn_capacity()} primitives",
        "scratch": f"at most {onednn.kept_scratch_bytes >> 20} MiB kept for each calling thread",
        "settings": " ".join(f"{name}={getattr(config, name)}" for name in settings.NAMES),
        "softmax": f"{event.impl or event.reason}, {verdict} torch",
    }
    for name, value in facts.items():
        click.echo(f"{name:<14}{value}")
    if not (is_right and event.impl):
        raise click.ClickException("expected softmax to run in oneDNN and match torch")


def _kernels() -> dict[str, str]:
    """What a few usual calls run on here, in each dtype, in a model and at each precision."""
    import torch

    import primcache

    def spelled(recording: primcache.Recording) -> str:
        return ", ".join(f"{it.op} {it.impl or 'by torch'}" for it in recording.events)

    def row(dtype: torch.dtype, precision: Any) -> str:
        rows, image = torch.ones(8, 64, dtype=dtype), torch.ones(1, 16, 8, 8, dtype=dtype)
        weights = torch.ones(64, 64, dtype=dtype), torch.ones(16, 16, 3, 3, dtype=dtype)
        matrix, filter = (primcache.pack(each, precision=precision) for each in weights)
        with primcache.override(strict=False), primcache.record() as recording:
            primcache.linear(rows, matrix)
            primcache.conv2d(image, filter)
            if precision is None:
                primcache.softmax(rows)
                primcache.layer_norm(rows, (64,))
                primcache.gelu(rows)
        return spelled(recording)

    def in_a_model() -> str:
        layers = torch.nn.ModuleList([torch.nn.Linear(64, 64), torch.nn.Conv2d(16, 32, 3, 2)])
        primcache.optimize(layers.eval())
        with torch.no_grad(), primcache.override(strict=False), primcache.record() as recording:
            layers[0](torch.ones(8, 64))
            layers[1](torch.ones(1, 16, 8, 8))
        return spelled(recording)

    dtypes = {name: row(getattr(torch, name), None) for name in ("float32", "bfloat16", "float16")}
    precisions = {f"as {name}": row(torch.float32, name) for name in ("bfloat16", "int8")}
    return dtypes | {"float32 model": in_a_model()} | precisions
