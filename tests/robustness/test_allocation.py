"""Memory really runs out, under a limit on the address space of a new process."""

import subprocess
from pathlib import Path

import pytest
from support.processes import run_python

PRELUDE = """
    from concurrent.futures import ThreadPoolExecutor
    import pytest, torch
    import primcache
    from support.memory import room_for
    from support.workload import mixed_calls

    primcache.configure(route="onednn", strict=True)
    MIB = 2**20
"""


def test_no_memory_for_the_result():
    program = """
    x = torch.randn(8192, 4096)
    primcache.softmax(x)
    with pytest.raises(RuntimeError, match="allocate"), room_for(16 * MIB):
        primcache.softmax(x)
    torch.testing.assert_close(primcache.softmax(x), x.softmax(-1))
    """
    run_python(PRELUDE + program)


def test_no_memory_for_a_packed_weight():
    program = """
    x, packed = torch.ones(2, 4096), primcache.pack(torch.ones(8192, 4096))
    primcache.linear(x, primcache.pack(packed.unpack()))
    with pytest.raises(RuntimeError, match="allocate"), room_for(64 * MIB):
        primcache.linear(x, packed)
    assert packed.nbytes == 0
    assert primcache.linear(x, packed).eq(4096).all()
    """
    run_python(PRELUDE + program)


def test_no_scratch_memory_leaves_the_destination_as_it_was():
    # A tensor that starts at an odd address goes through scratch memory of its own size.
    program = """
    expected = torch.randn(32 * MIB)
    x = torch.frombuffer(bytearray(128 * MIB + 1), dtype=torch.float32, offset=1)
    x.untyped_storage().copy_(expected.untyped_storage())
    primcache.mish(expected)
    with pytest.raises(MemoryError, match="out of memory"), room_for(16 * MIB):
        primcache.mish_(x)
    assert torch.equal(x, expected)
    assert torch.equal(primcache.mish_(x), primcache.mish(expected))
    """
    run_python(PRELUDE + program)


def test_no_memory_for_the_scratch_block_that_a_thread_keeps():
    program = """
    small, large = torch.randn(1, 256, 8, 8), torch.randn(1, 256, 160, 160)
    weight = torch.randn(1, 256, 3, 3) / 50
    expected = [torch.conv2d(image, weight) for image in (small, large)]
    primcache.conv2d(small, weight)
    # The other thread builds the plan, and lives on, so that its own block isn't freed meanwhile.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(primcache.conv2d, large, weight).result()
        with pytest.raises(MemoryError, match="out of memory"), room_for(8 * MIB):
            primcache.conv2d(large, weight)
    for image, answer in zip((small, large), expected):
        torch.testing.assert_close(primcache.conv2d(image, weight), answer, rtol=1e-4, atol=1e-4)
    """
    # Otherwise malloc would find the room among freed blocks, or in the other thread's arena.
    run_python(PRELUDE + program, MALLOC_ARENA_MAX="1", MALLOC_MMAP_THRESHOLD_="131072")


def test_no_memory_for_a_kernel():
    program = """
    calls = mixed_calls(9)
    primcache.abs(torch.ones(1))
    for call in calls:
        primcache.configure(capacity=0, onednn_capacity=0)
        with pytest.raises(MemoryError, match="build a kernel"), room_for(4 * MIB):
            call.run()
        primcache.configure(capacity=16, onednn_capacity=None)
        assert call.is_right(), call.name
    """
    run_python(PRELUDE + program)


@pytest.fixture
def failing_mmap(tmp_path):
    source, library = Path(__file__).with_name("failing_mmap.c"), tmp_path / "failing_mmap.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return str(library)


def test_memory_that_runs_out_in_the_middle_of_building_a_kernel(failing_mmap):
    # As when another thread takes the last of it. Each kind of call meets its first failure on a
    # thread of its own.
    program = """
    import ctypes

    countdown = ctypes.c_int.in_dll(ctypes.CDLL(None), "mappings_until_failure")
    failed = set()

    def fail_then_recover(call):
        for mapping in (1, 2, 3):
            primcache.configure(capacity=0, onednn_capacity=0)
            primcache.configure(capacity=16, onednn_capacity=None)
            countdown.value = mapping
            try:
                assert call.is_right(), call.name
            except MemoryError:
                failed.add(call.name)
            countdown.value = 0
            assert call.is_right(), call.name

    for call in mixed_calls(9):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fail_then_recover, call).result()
    assert failed >= {"softmax", "mish", "add of a row", "layer norm", "convolution"}, failed
    """
    run_python(PRELUDE + program, LD_PRELOAD=failing_mmap)
