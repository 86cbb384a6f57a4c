"""save_model and load_model.

A frozen weight is stored in `panel_format`, and any other tensor as it is. Every size that a
kernel gets comes from the model that is being filled: the file's are only compared with those.
"""

from __future__ import annotations

import glob
import inspect
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from primcache.core.dtypes import FLOATS
from primcache.core.layout import Meta
from primcache.models import modules, recognition
from primcache.models.frozen import Contents, FrozenWeight, contents_of
from primcache.models.layers import weight_norm
from primcache.models.optimization import Model, optimize, options_of
from primcache.models.storing import stored_file
from primcache.models.weights import architecture, registry
from primcache.observe.text import printable
from primcache.pytorch import compat
from primcache.pytorch.packing import check_precision
from primcache.pytorch.tensors import dtype_of, meta_of

_FOR_WEIGHTS = "exclude", "precision", "freeze"
_PACKINGS = "panels", "transposed panels"
"""By whether the weight is stored inputs by outputs."""
_DTYPES = {dtype_of(dtype).name: dtype for dtype in stored_file.DTYPES}


class _Record(NamedTuple):
    """What the description says of one tensor."""

    names: list[str]
    """More than one if it is tied. The first names its data."""
    dtype: str
    shape: list[int]
    order: list[int]
    """Its dimensions from outermost to innermost in memory. Plain data is stored in that order."""
    packing: str | None
    """None for plain data."""


def save_model(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Stores a model that was optimised with ``freeze=True``, for `load_model`.

    The file is in safetensors' format, and has every parameter and buffer and `optimize`'s options.
    It is written whole or not at all, and a model that has mapped an earlier one keeps that.
    """
    options = options_of(model)
    if options is None or not options["freeze"]:
        got = "a plain one" if options is None else "one that is not frozen"
        raise ValueError(f"expected a model that was optimised with freeze=True, got {got}")
    for name, module in model.named_modules():
        has = getattr(module, "_primcache_precision", options["precision"])
        if recognition.storage_of(module) and has != options["precision"]:
            _differ(f"precision={options['precision']!r} throughout", f"{has!r} in {name!r}")
    groups: dict[int, tuple[Tensor, list[str]]] = {}
    for name, tensor in _tensors_of(model).items():
        groups.setdefault(id(tensor), (tensor, []))[1].append(name)
    for name, value in model.state_dict(keep_vars=True).items():
        if id(value) not in groups:
            _differ("a model whose state is all in parameters and buffers", f"one with {name!r}")
    stored = [_stored(model, tensor, names) for tensor, names in groups.values()]
    description = {
        "options": options,
        "modules": architecture.describe(model),
        # The options don't tell that a module with no layer of ours was kept from being compiled.
        "blocks": [name for name, module in model.named_modules() if modules.is_block(module)],
        "tensors": [record._asdict() for record, _ in stored],
    }
    stored_file.write(Path(path), description, {record.names[0]: data for record, data in stored})


def load_model(model: Model, path: str | os.PathLike[str]) -> Model:
    """Fills a model, which may be on the meta device, from a file of `save_model`, and returns it.

    The model gets the file's dtypes, ties and options, and is frozen and in eval mode. Its tensors
    are mapped, so all the processes that load one file share one copy. A damaged file, a later
    format or another architecture raises `ValueError`, and leaves the model as it was.
    """
    own = _tensors_of(model)
    try:
        # The caller may still be in ``with torch.device("meta")``.
        with torch.inference_mode(False), compat.without_function_modes():
            description, data = stored_file.read(Path(path))
            options, described, blocks, records = _parts_of(description)
            _compare_tensors(own, records)
            architecture.compare(model, described)
            loaded: dict[str, Tensor] = {}
            for record in records:
                tensor = _loaded(model, own, record, data, options.get("precision"))
                loaded |= dict.fromkeys(record.names, tensor)
            del data  # a weight that is packed while it has an alias is packed again later
            with _undone_on_failure(model):
                _install(model, loaded, options, blocks)
    except ValueError as error:
        raise ValueError(printable(f"can't load {os.fspath(path)}: {error}")) from None
    return model


def _differ(expected: str, got: object) -> NoReturn:
    raise ValueError(printable(f"expected {expected}, got {got}"))


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def _packing(model: nn.Module, names: list[str]) -> str | None:
    """How the layers that have a tensor as their weight pack it, if there are any."""
    holders = (each.rpartition(".") for each in names)
    storages = {
        recognition.storage_of(model.get_submodule(at))
        for at, _, leaf in holders
        if leaf == "weight"
    }
    return _PACKINGS[registry.TRANSPOSED in storages] if any(storages) else None


def _stored(model: nn.Module, tensor: Tensor, names: list[str]) -> tuple[_Record, Tensor]:
    contents = contents_of(tensor)
    # Such as the tied table of a model that is saved without its head.
    if contents and _packing(model, names) != _PACKINGS[contents.is_transposed]:
        tensor, contents = contents.values(), None
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in stored_file.DTYPES
    if not contents and not (is_dense and is_plain):
        got = f"a {tensor.layout} {type(tensor).__name__} of {tensor.dtype} on {tensor.device}"
        _differ(f"a plain CPU tensor as {names[0]!r}", got)
    meta = meta_of(tensor)
    record = _Record(names, meta.dtype.name, [*meta.shape], [*meta.order], None)
    if contents:
        packing = _PACKINGS[contents.is_transposed]
        return record._replace(packing=packing), contents.packed._in_panels()
    return record, tensor.detach().permute(meta.order)


def _parts_of(description: Any) -> tuple[dict[str, Any], dict[str, Any], list[str], list[_Record]]:
    """Checks their types, since checksums don't tell who wrote a file."""

    def is_list(values: object, kind: type) -> bool:
        return type(values) is list and all(type(value) is kind for value in values)

    options, described, tensors = map(description.get, ("options", "modules", "tensors"))
    if not (type(described) is dict and is_list([*described.values()], dict)):
        _differ("a table of modules", f"{described!r:.80}")
    blocks = description.get("blocks", [])
    if not (is_list(blocks, str) and {*blocks} <= described.keys()):
        _differ("a list of the modules that are compiled", f"{blocks!r:.80}")
    if not is_list(tensors, dict) or any({*each} != {*_Record._fields} for each in tensors):
        _differ("a list of tensors", f"{tensors!r:.80}")
    records = [_Record(**each) for each in tensors]
    for record in records:
        names, dtype, shape, order, _ = record
        has_layout = is_list(shape, int) and is_list(order, int)
        has_layout = has_layout and sorted(order) == [*range(len(shape))]
        if not (is_list(names, str) and names and dtype in [*_DTYPES] and has_layout):
            _differ("a tensor's names, dtype and layout", f"{record!r:.200}")
    if type(options) is not dict or options.get("freeze") is not True:
        _differ("the options of a frozen model", f"{options!r:.80}")
    defaults = {name: it.default for name, it in inspect.signature(optimize).parameters.items()}
    check_precision(options.get("precision"))
    for name, value in options.items():
        is_flag = type(defaults.get(name)) is type(value) is bool
        if not (is_flag or name == "precision" or (name == "exclude" and is_list(value, str))):
            _differ("an option that this release's optimize takes", f"{name}={value!r:.80}")
    return options, described, blocks, records


def _compare_tensors(own: Mapping[str, Tensor], records: list[_Record]) -> None:
    stored = {name: record for record in records for name in record.names}
    for name, tensor in own.items():
        if name not in stored:
            _differ(f"{name!r} in the file", "no such tensor")
        _, dtype, shape, *_ = stored[name]
        if nn.parameter.is_lazy(tensor):
            _differ("a model whose lazy modules have run", f"no shape for {name!r}")
        if [*tensor.shape] != shape:
            _differ(f"the model's shape {tuple(tensor.shape)} for {name!r}", tuple(shape))
        are_floats = tensor.is_floating_point() and _DTYPES[dtype].is_floating_point
        if not are_floats and tensor.dtype != _DTYPES[dtype]:
            _differ(f"the model's {tensor.dtype} for {name!r}", dtype)
    for name, count in Counter(name for record in records for name in record.names).items():
        if name not in own or count > 1:
            _differ("only the model's tensors in the file, once each", f"{name!r} too")


def _loaded(
    model: nn.Module,
    own: Mapping[str, Tensor],
    record: _Record,
    data: Mapping[str, Tensor],
    precision: Any,
) -> Tensor:
    name, dtype = record.names[0], _DTYPES[record.dtype]
    if name not in data:
        _differ(f"data for {name!r}", "none")
    values = data[name]
    parameters = [own[each] for each in record.names if isinstance(own[each], nn.Parameter)]
    trains = any(it.trains if contents_of(it) else it.requires_grad for it in parameters)  # type: ignore[attr-defined]
    if record.packing is None:
        shape = tuple(record.shape[dim] for dim in record.order)
        if (values.dtype, values.shape) != (dtype, shape):
            got = f"{values.dtype} of shape {tuple(values.shape)}"
            _differ(f"{dtype} of shape {shape} as {name!r}", got)
        values = values.permute([*map(record.order.index, range(len(shape)))]).detach()
        return nn.Parameter(values, trains) if parameters else values
    can_pack = dtype_of(dtype) in FLOATS and own[name].numel() > 0
    packing = _packing(model, record.names) if can_pack else None
    if record.packing != packing:
        _differ(f"{packing or 'plain values'} for {name!r}", record.packing)
    meta = Meta.dense(tuple(own[name].shape), dtype_of(dtype), record.order)
    form = torch.empty_strided(*meta[:2], dtype=dtype, device="meta", requires_grad=trains)
    return FrozenWeight.of(Contents(form, precision, packing == _PACKINGS[True], values))


@contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[None]:
    """Puts back each module's class, its attributes, and what its dictionaries and lists held.

    Most of those are empty. An object for each would bring on a full garbage collection, which
    takes longer than all the rest of loading.
    """
    classes = {module: type(module) for module in model.modules()}
    tables = [
        table
        for module in classes
        for table in (vars(module), *vars(module).values())
        if isinstance(table, dict | list)
    ]
    held = [(dict(it) if isinstance(it, dict) else list(it)) if it else () for it in tables]
    try:
        yield
    except BaseException:
        for table, contents in zip(tables, held, strict=True):
            if _identities(table) != _identities(contents):  # some refuse any write
                table.clear()
                (table.update if isinstance(table, dict) else table.extend)(contents)
        for module, cls in classes.items():
            module.__class__ = cls
            is_taken = isinstance(module, modules.Optimized) and recognition.storage_of(module)
            weight_norm.adapt_hook(module, bool(is_taken))
        raise


def _identities(table: Any) -> list[int]:
    return [*map(id, [*table, *table.values()] if isinstance(table, dict) else table)]


def _install(
    model: nn.Module, tensors: Mapping[str, Tensor], options: dict[str, Any], blocks: list[str]
) -> None:
    for module in model.modules():
        # Or else `optimize` would take the new weights to have the old precision.
        if isinstance(module, modules.Optimized):
            modules.release(module)
    for name, tensor in tensors.items():
        holder, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(holder), leaf, tensor)
    _require_nothing_on_meta(model)
    model.eval()
    options = options | {"exclude": [*options.get("exclude", ()), *_plain_tables(model)]}
    if options.get("skip_padding"):
        # Its trial runs before layers are taken, and would unpack every weight for each call.
        optimize(model, **{name: options[name] for name in _FOR_WEIGHTS if name in options})
    optimize(model, **options)
    if options.get("compile"):
        for name, module in model.named_modules():
            modules.set_block(module, name in blocks)


def _require_nothing_on_meta(model: nn.Module) -> None:
    """Some of torch's operators take a tensor without values, and give uninitialised memory."""
    for name, module in model.named_modules():
        for attribute, value in vars(module).items():
            parts = value.values() if isinstance(value, dict) else value
            for part in parts if isinstance(value, dict | list | tuple) else (value,):
                is_empty = isinstance(part, Tensor) and part.is_meta
                # The hooks of weight norm, spectral norm and pruning compute it for each call.
                if is_empty and not any(hasattr(module, attribute + it) for it in ("_v", "_orig")):
                    raise ValueError(
                        "expected only parameters and buffers on the meta device, got the "
                        f"attribute {attribute!r} of {name!r}: make it a buffer, or make the model "
                        "on the CPU"
                    )


def _plain_tables(model: nn.Module) -> Iterator[str]:
    """The tied embeddings that were kept from freezing, which no option records."""
    layers = {id(module.weight) for module in model.modules() if recognition.storage_of(module)}
    for name, module in model.named_modules():
        is_tied = isinstance(module, nn.Embedding) and id(module.weight) in layers
        if is_tied and not contents_of(module.weight):
            yield glob.escape(name)
