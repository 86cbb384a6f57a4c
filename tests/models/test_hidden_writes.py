"""Every write to a weight is seen, through either entry point, and no read costs the fast path."""

import copy
import ctypes
import gc
import io
import pickle
import sys
import weakref

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
from support import small_models
from support.processes import run_python
from support.small_models import assert_same
from support.weights import (
    packed_bytes,
    plain_copy,
    randomised,
    with_packed_weights,
    with_plain_weights,
)
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import primcache
from primcache.models.weights import registry
from primcache.pytorch import storages


@pytest.fixture(autouse=True)
def serving():
    with torch.no_grad():
        yield


def follower(accelerate, model, input):
    """Packs the weights. The function asserts that the next result is new, and is eager's."""
    fast = accelerate(model)
    with with_packed_weights():
        results = [fast(input)]

    def assert_followed():
        with with_packed_weights():
            results.append(fast(input))
        assert_same(results[-1], plain_copy(model)(input))
        assert (results[-1] - results[-2]).abs().max() > 1e-3 * results[-1].abs().max()
        # Copying may have cleared a mark, which would cover up for the next write.
        fast(input)

    return assert_followed


def linear_follower(accelerate, size=64):
    layer = randomised(nn.Linear(size, size))
    return layer, follower(accelerate, layer, torch.randn(3, size))


def fused_update(weight):
    gradient = torch.zeros_like(weight)
    gradient[7, 5] = -1
    options = {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False}
    torch._fused_sgd_(
        [weight], [gradient], [], lr=1, maximize=False, is_first_step=False, **options
    )


def then_clone_lazily(weight):
    weight.data[7, 5] += 1
    weight._lazy_clone()


ONE_ELEMENT = {
    "data": lambda weight: weight.data[7, 5].add_(1),
    "out": lambda weight: torch.neg(torch.tensor(3.0), out=weight.data[7, 5]),
    "index_put": lambda weight: weight.data.index_put_(
        (torch.tensor([7]), torch.tensor([5])), torch.ones(1), accumulate=True
    ),
    "foreach": lambda weight: torch._foreach_add_([weight.data[7, :1]], 1),
    "numpy": lambda weight: weight.detach().numpy()[7, 5:6].fill(2),
    "dlpack": lambda weight: torch.from_dlpack(weight.detach())[7, 5].add_(1),
    "storage": lambda weight: weight.untyped_storage()[40:44].fill_(64),
    "fused": fused_update,
    "primcache": lambda weight: primcache.add_(weight.data[7, :1], torch.ones(1)),
    "lazy clone": then_clone_lazily,
}


def test_one_element_changed_by_any_route(accelerate):
    layer, assert_followed = linear_follower(accelerate)
    for write in ONE_ELEMENT.values():
        write(layer.weight)
        assert_followed()


@pytest.mark.parametrize("route", ONE_ELEMENT)
def test_one_element_of_a_weight_made_under_inference_mode(route):
    with torch.inference_mode():
        layer, assert_followed = linear_follower(primcache.optimize)
        ONE_ELEMENT[route](layer.weight)
        assert_followed()


VIEWS = {
    "numpy": lambda weight: weight.detach().numpy(),
    "numpy of a part": lambda weight: np.asarray(weight.data[4:]),
    "dlpack": lambda weight: torch.from_dlpack(weight.detach()),
    "dlpack of a part": lambda weight: torch.from_dlpack(weight.data[4:]),
    "dlpack of itself": lambda weight: torch.from_dlpack(weight.requires_grad_(False)),
    "capsule of a part": lambda weight: torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight[4:])),
    "capsule": lambda weight: torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight)),
}


def assert_read_afresh(fast, layer, memory, words):
    input = torch.randn(3, layer.in_features)
    for _ in range(2):
        memory[7, 5] += 1
        with with_plain_weights():
            assert_same(fast(input), nn.functional.linear(input, layer.weight, layer.bias))
    (report,) = primcache.explain(layer).layers
    assert all(part in report.reason for part in ("read afresh", words, "freeze=True")), report
    assert not report.nbytes


@pytest.mark.parametrize("is_packed_first", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("kind", VIEWS)
def test_a_weight_is_read_afresh_for_as_long_as_a_view_is_out(kind, is_packed_first):
    layer, input = primcache.optimize(randomised(nn.Linear(32, 32))), torch.randn(3, 32)
    if is_packed_first:
        layer(input)
    view = VIEWS[kind](layer.weight)
    assert_read_afresh(layer, layer, view, "NumPy array or a DLPack view")
    del view
    with with_packed_weights():
        assert_same(layer(input), plain_copy(layer)(input))


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "reach",
    [
        lambda weight: torch.empty(0).set_(weight.untyped_storage()[:]).view(32, 32),
        lambda weight: torch.from_dlpack(weight.detach().as_subclass(Subclass)),
    ],
    ids=["a slice of its storage", "dlpack of a subclass"],
)
@torch.inference_mode()
def test_a_weight_is_read_afresh_while_an_unknown_holder_has_its_memory(reach):
    layer = primcache.optimize(randomised(nn.Linear(32, 32)))
    view = reach(layer.weight)
    assert_read_afresh(layer, layer, view, "other than a plain tensor")
    del view
    with with_packed_weights():
        layer(torch.randn(3, 32))


def test_the_state_of_a_frozen_model_is_no_unknown_holder():
    model = nn.Sequential(
        nn.Linear(32, 32), nn.utils.parametrizations.weight_norm(nn.Linear(32, 8))
    )
    state = primcache.optimize(model, freeze=True).state_dict()
    with with_packed_weights():
        model(torch.randn(3, 32))
    del state


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_another_compilers_call_is_not_taken_for_a_view_and_hides_none(mode):
    layer, input = randomised(nn.Linear(32, 32)).requires_grad_(False), torch.randn(3, 32)
    fast = torch.compile(primcache.optimize(layer, precision="int8"), backend="aot_eager")
    for _ in range(2):
        with mode(), with_packed_weights(precision="int8"):
            fast(input)
        layer.weight.data[7, 5] += 1
    view = torch.from_dlpack(layer.weight)
    with mode():
        assert_read_afresh(fast, layer, view, "DLPack")


def test_a_view_that_the_collector_has_frozen():
    layer = primcache.optimize(randomised(nn.Linear(32, 32)))
    view = layer.weight.detach().numpy()
    gc.freeze()
    try:
        assert_read_afresh(layer, layer, view, "NumPy array")
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("kind", ["numpy", "shared", "file", "part of a file"])
def test_memory_that_is_not_torchs_alone_keeps_its_meaning(accelerate, kind, tmp_path):
    layer, path = randomised(nn.Linear(32, 32)), tmp_path / "weight"
    memory = np.memmap(path, np.float32, "w+", shape=(32, 32))
    memory[:] = layer.weight.detach().numpy()
    if kind == "numpy":
        layer.weight.data = torch.from_numpy(memory)
    elif kind == "shared":
        layer.share_memory()
        handle = layer.weight.untyped_storage()._share_fd_cpu_()
        memory = torch.empty(0).set_(torch.UntypedStorage._new_shared_fd_cpu(*handle)).view(32, 32)
    else:
        storage = torch.UntypedStorage.from_file(str(path), True, memory.nbytes)
        storage = storage if kind == "file" else storage[:]
        layer.weight.data = torch.empty(0).set_(storage).view(32, 32)
    words = "does not own" if kind == "numpy" else "another process"
    assert_read_afresh(accelerate(layer), layer, memory, words)


def test_a_weight_that_is_shared_after_packing():
    layer = primcache.optimize(randomised(nn.Linear(32, 32)))
    layer(torch.randn(3, 32))
    assert_read_afresh(layer, layer.share_memory(), layer.weight.data, "another process")


def test_weights_that_from_pretrained_maps_are_packed_where_they_lie(tmp_path):
    randomised(small_models.bert()).save_pretrained(tmp_path)
    model, tokens = type(small_models.bert()).from_pretrained(tmp_path), torch.randint(99, (1, 5))
    weight, held = model.pooler.dense.weight, model.state_dict()
    address, stored = weight.const_data_ptr(), (tmp_path / "model.safetensors").read_bytes()
    primcache.optimize(model)
    for _ in range(2):
        with with_packed_weights():
            actual = model(tokens).pooler_output
        assert_same(actual, plain_copy(model)(tokens).pooler_output)
        model(tokens)
        held["pooler.dense.weight"].data[7, 5] += 1
    assert weight.const_data_ptr() == address
    assert (tmp_path / "model.safetensors").read_bytes() == stored


def with_gradients(layer):
    with torch.enable_grad():
        return layer(torch.randn(3, 32, requires_grad=True))


READS = {
    "state_dict": lambda layer: layer.state_dict(),
    "a norm": lambda layer: layer.weight.norm(),
    "a view": lambda layer: layer.weight.T[1:],
    "save": lambda layer: torch.save(layer.state_dict(), io.BytesIO()),
    "pickle": pickle.dumps,
    "deepcopy": copy.deepcopy,
    "numpy": lambda layer: (layer.weight.detach().numpy().sum(), layer.state_dict()),
    "data_ptr": lambda layer: layer.weight.data_ptr(),
    "a graph": with_gradients,
    "a lazy clone": lambda layer: layer.weight._lazy_clone(),
}


@pytest.mark.parametrize("is_packed_first", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("read", READS)
def test_a_read_costs_at_most_one_repack(read, is_packed_first):
    layer, input = primcache.optimize(randomised(nn.Linear(32, 32))), torch.randn(3, 32)
    if is_packed_first:
        layer(input)
    kept = READS[read](layer)
    with with_packed_weights(repacks=(0, 1)):
        for _ in range(3):
            layer(input)
    del kept


def test_packing_one_weight_of_a_storage_hides_no_write_from_another():
    memory, input = torch.randn(2, 32, 32), torch.randn(3, 32)
    layers = [primcache.optimize(nn.Linear(32, 32)) for _ in memory]
    for layer, part in zip(layers, memory, strict=True):
        layer.weight.data = part
    for _ in range(2):
        with with_packed_weights(repacks=(2,)):
            results = [layer(input) for layer in layers * 2]
        assert_same(results[1], input @ memory[1].T + layers[1].bias)
        memory.data[1, 7, 5] += 1


def test_a_write_that_was_under_way_during_packing():
    """``apply_`` takes its pointer first, as an optimiser's step in another thread would."""
    layer, input = primcache.optimize(randomised(nn.Linear(8, 8))), torch.randn(3, 8)
    for reach in (lambda: layer.weight.data, lambda: layer.weight.data[3]):
        reach().apply_(lambda value: (layer(input), value + 1)[1])
        with with_packed_weights():
            assert_same(layer(input), input @ layer.weight.T + layer.bias)


def test_packing_ends_when_a_holder_that_may_be_writing_lets_go():
    layer, input = primcache.optimize(randomised(nn.Linear(32, 32))), torch.randn(3, 32)
    graph = with_gradients(layer)
    memory = torch.from_dlpack(torch.utils.dlpack.to_dlpack(layer.weight))
    layer(input)
    memory[7, 5] += 1
    del memory
    with with_packed_weights():
        assert_same(layer(input), input @ layer.weight.T + layer.bias)
    del graph


def test_a_lazy_clone_and_its_weight_go_their_own_ways():
    layer, assert_followed = linear_follower(primcache.optimize)
    for _ in range(2):
        before, clone = layer.weight.clone(), layer.weight._lazy_clone()
        layer(torch.randn(3, 64))
        assert layer.weight.const_data_ptr() == clone.const_data_ptr()
        layer.weight.data[7, 5] += 1
        assert_followed()
        assert torch.equal(clone, before)


def test_a_storage_that_is_resized():
    layer, assert_followed = linear_follower(primcache.optimize)
    storage = layer.weight.untyped_storage()
    storage.resize_(2 * storage.nbytes())
    layer.weight.data[7, 5] += 1
    assert_followed()
    storage.resize_(0)
    storage.resize_(layer.weight.nbytes)
    layer.weight.data.normal_()
    assert_followed()


@pytest.mark.heavy
def test_torchs_operators_and_the_users_threads_are_safe_on_a_packed_weight():
    """Several threads take a writable pointer at once, which torch's own mark does not survive."""
    finished = run_python("""
        import threading, torch, primcache

        torch.set_grad_enabled(False)
        layer, input = primcache.optimize(torch.nn.Linear(64, 64)), torch.randn(2, 64)
        expected, weight = layer(input), layer.weight.data
        barrier, agreed = threading.Barrier(4), []

        @torch.no_grad()
        def work():
            for _ in range(150):
                barrier.wait(20)
                weight.mul_(1)
                agreed.append(torch.allclose(layer(input), expected, atol=1e-5))

        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        layer(input)
        weight.index_add_(0, torch.tensor([3]), torch.ones(1, 64))
        print(sum(agreed), torch.allclose(layer(input), input @ weight.T + layer.bias, atol=1e-5))
    """)
    assert finished.stdout.split() == ["600", "True"]


@pytest.mark.heavy
def test_a_torch_that_keeps_a_mark_through_a_write_is_not_trusted():
    finished = run_python("""
        import torch, primcache

        torch.set_grad_enabled(False)
        torch.UntypedStorage.fill_ = lambda self, value: self
        layer, input = primcache.optimize(torch.nn.Linear(64, 64)), torch.randn(2, 64)
        layer(input)
        layer.weight.data[7] = 0
        assert torch.allclose(layer(input), input @ layer.weight.T + layer.bias, atol=1e-5)
        print(primcache.explain(layer))
    """)
    assert "read afresh: this version of torch" in finished.stdout


def test_data_replaced_by_the_same_address(accelerate):
    layer, assert_followed = linear_follower(accelerate)
    vector = parameters_to_vector(layer.parameters())
    for _ in range(2):
        vector.add_(1)
        vector_to_parameters(vector, layer.parameters())
        assert_followed()


def test_weights_tied_through_data(accelerate):
    head, embedding = nn.Linear(16, 99, bias=False), nn.Embedding(99, 16)
    head.weight.data = embedding.weight.data
    assert_followed = follower(accelerate, head, torch.randn(3, 16))
    embedding.load_state_dict({"weight": torch.randn(99, 16)})
    assert_followed()


def test_a_call_from_a_fused_optimisers_own_hook(accelerate):
    layer, assert_followed = linear_follower(accelerate, 32)
    optimizer, steps = torch.optim.Adam(layer.parameters(), lr=0.1, fused=True), []
    optimizer.register_step_post_hook(lambda *_: steps.append(assert_followed()))
    layer.weight.grad = torch.randn(32, 32)
    optimizer.step()
    assert len(steps) == 1


def test_a_collective(accelerate, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    layer, assert_followed = linear_follower(accelerate, 32)
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        dist.scatter(layer.weight, [torch.randn(32, 32)])
    finally:
        dist.destroy_process_group()
    assert_followed()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_peft_merges_and_unmerges_an_adapter(accelerate, dtype):
    base, input = small_models.mlp().to(dtype), torch.randn(5, 24).to(dtype)
    config = peft.LoraConfig(r=4, target_modules=["0", "3"], init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    eager, fast = copy.deepcopy(model), accelerate(model)

    def assert_alike(actual, expected):
        if dtype == torch.float32:
            assert_same(actual, expected)
        else:
            assert (actual - expected).abs().max() < 4 * 2**-8 * expected.abs().max()

    with eager.disable_adapter():
        without = eager(input)
    assert (eager(input) - without).abs().max() > 0.1 * without.abs().max()
    for step in ("eval", "merge_adapter", "unmerge_adapter"):
        for each in (model, eager):
            getattr(each, step)()
        assert_alike(fast(input), eager(input))
    assert packed_bytes(model) or dtype != torch.float32
    assert_alike(accelerate(model.merge_and_unload())(input), eager.merge_and_unload()(input))


def test_each_tensor_of_a_folded_batch_norm(compile_model):
    model = small_models.Residual()
    assert_followed = follower(compile_model, model, torch.randn(2, 8, 6, 6))
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.data.view(-1)[1] += 0.5
            assert_followed()


def test_a_weight_stored_inputs_by_outputs(accelerate):
    from transformers.pytorch_utils import Conv1D

    layer = Conv1D(48, 32)
    assert_followed = follower(accelerate, layer, torch.randn(2, 3, 32))
    layer.weight.data[:, :12] += 1
    assert_followed()


def test_a_cast_for_autocast_goes_with_its_entry(accelerate):
    layer, input = nn.Linear(32, 32, bias=False), torch.eye(32)
    fast = accelerate(layer)
    for _ in range(2):
        with torch.autocast("cpu"):
            assert torch.equal(fast(input), layer.weight.T.bfloat16())
        layer.weight.data.neg_()


def test_the_fields_of_a_mark_are_found_whatever_the_padding_holds():
    assert storages.can_mark()
    for byte in (0, 1, 255) * 10:
        litter = [bytes([byte]) * size for size in range(600, 9000, 200)]
        del litter
        assert storages._locate_fields() == storages._deleters()
        assert storages._marks_behave()
        assert storages._stamps_behave()


def entry_of(weight, *others, statistics=()):
    return registry.current(FIRST, (weight, *others), statistics)


FIRST = registry.Derivation(lambda weight, *_: weight)


def test_any_element_of_a_parameter_or_a_statistic_is_noticed():
    weight, statistic = nn.Parameter(torch.zeros(20, 15)), torch.zeros(300)
    for tensor in (weight, statistic):
        for at in range(300):
            entry = entry_of(weight, statistics=[statistic])
            tensor.data.view(-1)[at] = -0.0
            assert entry_of(weight, statistics=[statistic]) is not entry


def test_nan_causes_no_packing():
    memory = torch.full((64, 128), torch.nan)
    weight = nn.Parameter(memory[:, ::2])
    entry = entry_of(weight)
    assert entry_of(weight) is entry is not None


def test_refresh_finds_a_write_through_a_raw_address(accelerate):
    layer = randomised(nn.Linear(64, 64))
    element = ctypes.c_float.from_address(layer.weight.data_ptr())
    assert_followed = follower(accelerate, layer, torch.randn(3, 64))
    element.value += 1
    primcache.refresh(layer)
    assert_followed()


def test_a_weight_that_has_lost_its_memory_is_not_read():
    weight = nn.Parameter(torch.rand(64, 64))
    assert entry_of(weight)
    weight.untyped_storage().resize_(0)
    assert entry_of(weight) is None


def test_copy_on_write_storage_stays_shared():
    weight = nn.Parameter(torch.rand(64, 64)._lazy_clone())
    assert entry_of(weight) is entry_of(weight) is not None
    assert torch._C._is_cow_tensor(weight)


@pytest.mark.parametrize("ending", ["write", "death"])
def test_all_that_was_derived_goes_with_the_entry(ending):
    layer, input = primcache.optimize(nn.Linear(32, 32)), torch.randn(3, 32)
    layer(input)
    with torch.autocast("cpu"):
        layer(input)
    packed = registry.current(registry.AS_STORED, (layer.weight,)).weight
    buffers = [buffer for _, buffer in packed._layouts.values()]
    derived = [weakref.ref(each) for each in (packed, *packed._casts.values(), *buffers)]
    assert len(derived) == 3
    del packed, buffers
    if ending == "write":
        layer.weight.data.neg_()
        layer(input)
    else:
        del layer
    assert [each() for each in derived] == [None] * 3


def test_no_python_runs_when_a_weight_dies():
    """An interrupt that arrived in a callback or a finaliser would be printed and dropped."""
    layer, frames = primcache.optimize(nn.Linear(1024, 1024)), []
    layer(torch.randn(3, 1024))
    weight = layer.weight
    del layer
    gc.collect()
    entries, profiler = len(registry._entries), sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
    del weight
    sys.setprofile(profiler)
    assert (frames, len(registry._entries)) == ([], entries - 1)
