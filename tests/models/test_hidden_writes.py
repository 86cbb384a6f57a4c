"""Writes that move no version counter are noticed, through either entry point."""

import copy
import gc
import sys
import weakref

import peft
import pytest
import torch
import torch.distributed as dist
from support import small_models
from support.outcomes import in_onednn
from support.small_models import assert_same
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import primcache
from primcache.models import registry


@pytest.fixture(autouse=True)
def serving():
    with torch.no_grad():
        yield


def follower(accelerate, model, input, calls=1):
    """Packs the weights. The function asserts that the next result is new, and is eager's."""
    fast = accelerate(model)
    results = [fast(input)]
    assert registry.packed_bytes(model.parameters())

    def assert_followed():
        with in_onednn(calls):
            results.append(fast(input))
        assert registry.packed_bytes(model.parameters())
        assert_same(results[-1], primcache.restore(copy.deepcopy(model))(input))
        assert (results[-1] - results[-2]).abs().max() > 1e-3 * results[-1].abs().max()

    return assert_followed


def linear_follower(accelerate, size=16):
    layer = nn.Linear(size, size)
    return layer, follower(accelerate, layer, torch.randn(3, size))


@pytest.mark.parametrize("size", [16, 64])
def test_a_write_through_data_or_numpy(accelerate, size):
    layer, assert_followed = linear_follower(accelerate, size)
    layer.weight.data += torch.randn(size, size)
    assert_followed()
    layer.weight.detach().numpy()[:, ::4] = 0
    assert_followed()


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
    assert registry.packed_bytes(model.parameters()) or dtype != torch.float32
    assert_alike(accelerate(model.merge_and_unload())(input), eager.merge_and_unload()(input))


def test_each_tensor_of_a_folded_batch_norm(compile_model):
    model = small_models.Residual()
    assert_followed = follower(compile_model, model, torch.randn(2, 8, 6, 6), calls=2)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.data.view(-1)[1::4] += 0.5
            assert_followed()


def test_each_tensor_of_joined_projections(compile_model):
    class Projections(nn.ModuleList):
        def forward(self, input):
            heads = (layer(input).view(1, 5, 4, 80).transpose(1, 2) for layer in self)
            query, key, value = heads
            return nn.functional.scaled_dot_product_attention(query, key, value)

    model = Projections(nn.Linear(32, 320) for _ in range(3))
    assert_followed = follower(compile_model, model, torch.randn(1, 5, 32), calls=2)
    for name, parameter in model.named_parameters():
        # Softmax cancels a key's bias, unless that is not finite.
        if name != "1.bias":
            parameter.data[-80:] += 0.1
            assert_followed()
    model[1].bias.data[-80:] = torch.nan
    input = torch.randn(1, 5, 32)
    assert_same(compile_model(model)(input), model(input))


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


def entry_of(weight, *others, statistics=()):
    return registry.current(FIRST, (weight, *others), statistics)


FIRST = registry.Derivation(lambda weight, *_: weight)
LAYOUTS = {
    "contiguous": lambda: torch.rand(64, 128),
    "odd": lambda: torch.rand(17, 19),
    "transposed": lambda: torch.rand(128, 64).T,
    "with gaps": lambda: torch.rand(128, 300)[::2, 7:263:2],
    "channels-last": lambda: torch.rand(16, 32, 2, 2).to(memory_format=torch.channels_last),
    "tiny": lambda: torch.rand(4, 4),
    "bfloat16": lambda: torch.rand(64, 128).bfloat16(),
    "float16": lambda: torch.rand(64, 128).half(),
}


def quarters(shape):
    """Masks of regular quarters of the elements, rounded up."""
    places = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    flat = torch.arange(shape.numel()).view(shape)
    for place in (flat, *places[:2]):
        for part in range(4):
            yield place % 4 == part
            yield place * 4 // (place.max() + 1) == part
    for part in range(4):
        yield (places[0] * 2 // shape[0]) * 2 + places[1] * 2 // shape[1] == part
        yield (places[0] + places[1]) % 4 == part


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_regular_quarter_is_noticed(layout):
    # As a later member it is stamped alike, even in a dtype that oneDNN lacks here.
    first, weight = nn.Parameter(torch.rand(2, 2)), nn.Parameter(LAYOUTS[layout]())
    for mask in list(quarters(weight.shape)) * 5:
        entry = entry_of(first, None, weight)
        assert entry is not None
        assert entry_of(first, None, weight) is entry
        weight.data[mask] *= -1
        assert entry_of(first, None, weight) is not entry


def test_sparser_writes_are_noticed_with_the_stated_odds():
    weight, missed = nn.Parameter(torch.rand(100, 100) + 1), 0
    for _ in range(400):
        registry.forget([weight])
        entry = entry_of(weight)
        weight.data[:, 37] *= -1
        missed += entry_of(weight) is entry
    assert 0.4 < missed / 400 < 0.65  # 0.99**64 is 0.53


def test_any_element_of_a_small_parameter_or_a_statistic_is_noticed():
    weight, statistic = nn.Parameter(torch.zeros(16, 16)), torch.zeros(300)
    for elements in (weight.data.view(-1), statistic):
        for at in range(len(elements)):
            entry = entry_of(weight, statistics=[statistic])
            elements[at] = -0.0
            assert entry_of(weight, statistics=[statistic]) is not entry


def test_nan_and_the_memory_between_the_elements_cause_no_packing():
    memory = torch.full((64, 128), torch.nan)
    weight = nn.Parameter(memory[:, ::2])
    entry = entry_of(weight)
    memory.data[:, 1::2] = 0
    assert entry_of(weight) is entry is not None


def test_a_single_element_is_still_noticed_by_a_version_an_optimiser_or_refresh():
    layer = primcache.optimize(nn.Linear(256, 256))
    layer.weight.grad = torch.zeros(256, 256)
    layer.weight.grad[3, 5] = 1

    def write_and_refresh():
        layer.weight.data[3, 5] += 1
        primcache.refresh(layer)

    step = torch.optim.SGD([layer.weight], lr=1, fused=True).step
    for write in (lambda: layer.weight[3, 5].add_(1), step, write_and_refresh):
        entry = entry_of(layer.weight)
        write()
        assert entry_of(layer.weight) is not entry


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
