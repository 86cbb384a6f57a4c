"""``primcache doctor``."""

from __future__ import annotations

import click


@click.command()
def doctor() -> None:
    """Show the library, ISA, threads and dtypes in use, and try a softmax on them.

    Exits with 1 if operators would not run in oneDNN.
    """
    import torch

    import primcache

    try:
        from primcache.core import library, native, settings
        from primcache.core.dtypes import FLOATS, DType
        from primcache.kernels import processor
        from primcache.pytorch import control as control  # applies the settings

        onednn = library.loaded()
    except (RuntimeError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    if onednn is None:
        raise click.ClickException(f"no usable oneDNN library. {library.HOW_TO_GET_ONE}")

    scores = torch.randn(64, 256)
    with primcache.override(route="onednn", strict=False), primcache.record() as recording:
        is_right = torch.allclose(primcache.softmax(scores), scores.softmax(-1))
    (event,) = recording.events
    dtypes = (
        f"{dtype} {'in oneDNN' if library.runs(dtype) else 'falls back'}"
        for dtype in (*FLOATS, DType("float64", 8))
    )
    verdict = "matches" if is_right else "DIFFERS from"
    config = settings.current()
    facts = {
        "primcache": primcache.__version__,
        "torch": torch.__version__,
        "library": f"oneDNN {onednn.version}, OpenMP, {onednn.path}",
        "ISA": onednn.isa,
        "own kernels": f"{settings.ISAS[processor.isa()]}, in float32, bfloat16 and float16",
        "threads": torch.get_num_threads(),
        "dtypes": ", ".join(dtypes),
        "oneDNN cache": f"{native.onednn_capacity()} primitives",
        "scratch": f"at most {onednn.kept_scratch_bytes >> 20} MiB kept for each calling thread",
        "settings": " ".join(f"{name}={getattr(config, name)}" for name in settings.NAMES),
        "softmax": f"{event.impl or event.reason}, {verdict} torch",
    }
    for name, value in facts.items():
        click.echo(f"{name:<14}{value}")
    if not (is_right and event.impl):
        raise click.ClickException("expected softmax to run in oneDNN and match torch")
