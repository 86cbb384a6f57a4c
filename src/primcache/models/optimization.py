"""optimize, restore and refresh."""

from __future__ import annotations

import glob
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NoReturn, TypedDict, TypeVar

from torch import nn

from primcache.models import freezing, modules, recognition
from primcache.models.capture.blocks import blocks_of
from primcache.models.explaining.explanation import warn_if_nothing_is_taken
from primcache.models.frozen import contents_of
from primcache.models.modules import Optimized
from primcache.models.padding import survey
from primcache.models.recognition import walk
from primcache.models.weights import registry
from primcache.observe.text import printable
from primcache.pytorch.packing import Precision, check_precision

Model = TypeVar("Model", bound=nn.Module)


class Options(TypedDict):
    """The keyword arguments of `optimize`."""

    exclude: tuple[str, ...]
    precision: Precision | None
    freeze: bool
    skip_padding: bool
    compile: bool


def optimize(
    model: Model,
    *,
    exclude: Iterable[str] = (),
    precision: Precision | None = None,
    freeze: bool = False,
    skip_padding: bool = False,
    compile: bool = False,
) -> Model:
    """Moves a model's linear layers, convolutions, norms, attention and activations to primcache.

    Works in place and returns the model. Weights are packed at their first use without gradients.
    `exclude` has names, as in ``named_modules()``, or glob patterns; those modules and all inside
    them are left alone.

    `precision` says how products are stored and computed: in their weights' own dtype, in
    ``"bfloat16"``, or in ``"int8"``, which convolutions don't take up. `freeze` packs at once, and
    releases the plain weights: the model then takes no write or gradient until `restore`.

    The latest call's options hold for every module. `ValueError` is raised, with nothing changed,
    if they need values that freezing has rounded away.

    With `skip_padding`, a call without gradients computes only the positions that its
    ``attention_mask`` keeps. The model is tried on a small batch first, and `ValueError` is raised
    if it mixes positions other than through masked attention.

    With `compile`, a call without gradients traces each kind of block once, and runs it as a fused
    program at any size. What can't be traced runs as without it, and `explain` says why.
    """
    check_precision(precision)
    for name, flag in (("freeze", freeze), ("skip_padding", skip_padding), ("compile", compile)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    found = list(walk(model))
    left: set[nn.Module] = set()
    for pattern in [exclude] if isinstance(exclude, str) else exclude:
        matches = [module for name, module, _ in found if fnmatchcase(name, pattern)]
        if not matches:
            children = printable(", ".join(name for name, _ in model.named_children()))
            raise ValueError(
                f"exclude: expected the name of a module (the top ones are {children}), "
                f"got {pattern!r}"
            )
        left.update(inner for module in matches for inner in module.modules())
    taken = {module for _, module, parent in found if _can_take(module, parent)} - left
    frozen = {
        module: (name, contents)
        for name, module, _ in found
        for contents in map(contents_of, module.parameters(recurse=False))
        if contents
    }
    changed = {
        module
        for module in frozen
        if module in left or getattr(module, "_primcache_precision", precision) != precision
    }
    for module, (name, contents) in frozen.items():
        if module in changed and contents.is_rounded:
            _refuse_to_unround(name, contents.packed.precision, precision, module in left)
    roles = survey.roles_in(model, left) if skip_padding else {}
    untaken = {module for _, module, _ in found if recognition.is_known(module)} - taken
    blocks = blocks_of(model, left) - untaken if compile else set()
    freezing.thaw(changed if freeze else frozen)
    for _, module, _ in found:
        had = getattr(module, "_primcache_precision", precision)
        if isinstance(module, Optimized) and (module in left or had != precision):
            registry.forget(module.parameters(recurse=False))
        if module in taken:
            is_frozen = module in frozen and contents_of(module.weight) is not None
            modules.take(module, precision, is_frozen)
        elif module in left and isinstance(module, Optimized):
            modules.release(module)
        modules.give_role(module, roles.get(module))
        modules.set_block(module, module in blocks)
    if freeze:
        freezing.freeze(model, taken, left)
    freezing.guard(model)
    if not blocks:
        warn_if_nothing_is_taken(model)
    return model


def _refuse_to_unround(
    name: str, has: str | None, asked: str | None, is_excluded: bool
) -> NoReturn:
    got = "it in exclude" if is_excluded else repr(asked)
    raise ValueError(
        f"expected precision={has!r} for {name or 'the model'!r}, which freezing has rounded, "
        f"got {got}: load the weights again, or call primcache.restore(model) to go on from the "
        "rounded values"
    )


def options_of(model: nn.Module) -> Options | None:
    """The arguments with which `optimize` makes a plain model like this one; None if it is plain.

    They are read from the modules, so they hold for a copy or a part too. `exclude` names the
    outermost modules that were left although they, or something in them, could be taken.
    """
    taken = [module for _, module, _ in walk(model) if isinstance(module, Optimized)]
    if not taken:
        return None
    return Options(
        exclude=tuple(map(glob.escape, _left_out(model, ""))),
        precision=next(filter(None, (module._primcache_precision for module in taken)), None),
        freeze=any(module._primcache_is_frozen for module in taken),
        skip_padding=any(module._primcache_role for module in taken),
        compile=any(module._primcache_is_block for module in taken),
    )


def _left_out(parent: nn.Module, prefix: str) -> Iterator[str]:
    for name, child in parent.named_children():
        inside = list(walk(child))
        if any(isinstance(module, Optimized) for _, module, _ in inside):
            yield from _left_out(child, f"{prefix}{name}.")
        elif any(_can_take(module, above if path else parent) for path, module, above in inside):
            yield prefix + name


def _can_take(module: nn.Module, parent: nn.Module | None) -> bool:
    return recognition.is_known(module) and not recognition.obstacle(module, parent)


def restore(model: Model) -> Model:
    """Undoes `optimize`, and frees the packed weights. Frozen ones become parameters again.

    They are the same objects, with their hooks and ``requires_grad`` but no ``grad``, so an earlier
    optimiser goes on working. They have their original bits, unless a lower precision rounded them.
    """
    found = list(walk(model))
    freezing.thaw(model.modules())
    freezing.guard(model)
    for _, module, _ in found:
        if isinstance(module, Optimized):
            modules.release(module)
    return refresh(model)


def refresh(model: Model) -> Model:
    """Packs the weights again at their next use, for `optimize` and the compile backend alike.

    Needed only after a write that bypasses torch altogether: through a raw address that was taken
    before the weight was packed, or to the checkpoint file that it is mapped from.
    """
    weights = [each for _, module, _ in walk(model) for each in module.parameters(recurse=False)]
    registry.forget(weights)
    return model
