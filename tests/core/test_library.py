"""What only a new process can show: how the library is found, and what oneDNN itself prints."""

import ctypes
import platform

import pytest
import torch  # noqa: F401  (its OpenMP runtime must be there before the extension)
from support.libraries import RIGHT_IN_ONEDNN, after_following, compile_library
from support.processes import run_python

from primcache.core import library, native

OURS = f"3.2.0 {library.PRIVATE_COPY}\n"
with_a_private_copy = pytest.mark.skipif(platform.machine() != "x86_64", reason="Intel has none")


def test_five_equal_calls_are_one_creation_and_five_jit_executions():
    finished = run_python(
        """
        import torch, primcache
        scores = torch.randn(8, 128)
        for _ in range(5):
            primcache.softmax(scores)
        """,
        ONEDNN_VERBOSE="2",
        PRIMCACHE_ROUTE="onednn",
    )
    lines = finished.stdout.splitlines()
    creations = [line for line in lines if ",create:" in line]
    executions = [line for line in lines if ",exec,cpu," in line]
    assert (len(creations), len(executions)) == (1, 5)
    assert all(",softmax,jit:" in line for line in creations + executions)


def test_environment_configures_a_process_and_a_missing_dtype_falls_back():
    finished = run_python(
        """
        import torch, primcache
        from primcache.core import native
        x = torch.randn(4, 8)
        primcache.softmax(x)
        for _ in range(2):
            assert torch.equal(primcache.softmax(x.bfloat16()), x.bfloat16().softmax(-1))
        stats = primcache.stats()
        print(stats.bypasses, stats.fallbacks, native.onednn_capacity())
        """,
        ONEDNN_MAX_CPU_ISA="AVX2",
        PRIMCACHE_CAPACITY="0",
        PRIMCACHE_ONEDNN_CAPACITY="9",
        PRIMCACHE_ROUTE="onednn",
        PRIMCACHE_VERBOSE="1",
    )
    assert finished.stdout == "{'disabled': 1} {'dtype': 2} 9\n"
    assert finished.stderr.count("primcache_verbose,v1,fallback,softmax,dtype") == 2


def test_without_a_library_torch_computes_after_one_warning():
    finished = run_python(
        """
        import warnings, torch, primcache
        from primcache.core import library
        library._candidates = lambda: iter(["libdnnl-absent.so.3"])
        warnings.simplefilter("always")
        x = torch.randn(3, 4)
        primcache.configure(onednn_capacity=4)
        assert torch.equal(primcache.softmax(x, 0), x.softmax(0))
        assert torch.equal(primcache.exp(x), x.exp())
        assert torch.equal(primcache.add_(x.clone(), x[0]), x + x[0])
        print(primcache.stats().fallbacks)
        """,
        PRIMCACHE_DNNL_LIBRARY="",
    )
    assert finished.stdout == "{'no-library': 3}\n"
    assert finished.stderr.count("no usable oneDNN") == 1
    assert library.HOW_TO_GET_ONE in finished.stderr


def test_named_library_that_will_not_load_is_an_error_each_time(tmp_path):
    impostor = tmp_path / "libdnnl.so.3"
    impostor.write_text("no library")
    finished = run_python(
        """
        import torch, primcache
        x = torch.ones(3)
        for operator in (primcache.softmax_, primcache.exp_, primcache.softmax_):
            try:
                operator(x)
            except RuntimeError as error:
                print(error)
        assert x.eq(1).all()
        """,
        PRIMCACHE_DNNL_LIBRARY=str(impostor),
    )
    expected = f"PRIMCACHE_DNNL_LIBRARY must name a usable libdnnl.so.3, got '{impostor}'"
    assert finished.stdout.count(expected) == 3


def stand_in(path, runtime, *flags):
    """A libdnnl.so.3 whose functions abort, but for its version and its use of a runtime."""
    source = f"""
        #include <stdlib.h>
        static const struct {{ int major, minor, patch; char *hash; unsigned cpu, gpu; }}
            version = {{3, 99, 0, "", 2, 0}};
        const void *dnnl_version(void) {{ return &version; }}
        void dnnl_memory_desc_query(void) {{ abort(); }}
        void dnnl_memory_desc_destroy(void) {{ abort(); }}
        void dnnl_primitive_destroy(void) {{ abort(); }}
        void dnnl_memory_set_data_handle_v2(void) {{ abort(); }}
        void {runtime}(void);
        void work(void) {{ {runtime}(); }}
    """
    return compile_library(path, source, "-Wl,-soname,libdnnl.so.3", *flags)


@pytest.mark.heavy
@with_a_private_copy
def test_the_private_copy_and_another_libdnnl_never_meet(tmp_path):
    other = stand_in(tmp_path / "libdnnl.so.3", "abort")
    before = f"import ctypes; ctypes.CDLL({other!r}, ctypes.RTLD_GLOBAL)\n{RIGHT_IN_ONEDNN}"
    assert run_python(before, PRIMCACHE_DNNL_LIBRARY="").stdout == OURS

    after = f"""{RIGHT_IN_ONEDNN}
import ctypes
assert not hasattr(ctypes.CDLL(None), "dnnl_version")
assert hasattr(ctypes.CDLL("libdnnl.so.3"), "work")
"""
    search = {"LD_LIBRARY_PATH": str(tmp_path), "PRIMCACHE_DNNL_LIBRARY": ""}
    assert run_python(after, **search).stdout == OURS


@pytest.mark.heavy
@with_a_private_copy
def test_a_named_library_is_refused_if_it_would_bind_to_another(tmp_path):
    named, other = (stand_in(tmp_path / name, "abort") for name in ("named.so", "other.so"))
    variables = {"LD_PRELOAD": other, "PRIMCACHE_DNNL_LIBRARY": named}
    message = run_python(RIGHT_IN_ONEDNN, check=False, **variables).stderr
    assert f"expected no other oneDNN in the global scope, found {other}" in message
    assert after_following(message, RIGHT_IN_ONEDNN, **variables).stdout == OURS


def test_a_library_on_another_openmp_runtime_is_refused(tmp_path):
    source = "void omp_get_thread_num(void) {} void __kmpc_fork_call(void) {}"
    runtime = compile_library(tmp_path / "libother.so", source)
    named = stand_in(tmp_path / "libdnnl.so.3", "__kmpc_fork_call", runtime)
    if hasattr(ctypes.CDLL(None), "__kmpc_fork_call"):
        pytest.skip("torch's runtime is LLVM's or Intel's, which would serve this library too")
    with pytest.raises(RuntimeError, match=f"expected torch's OpenMP runtime, .*, found {runtime}"):
        native.load(named)


def test_a_library_with_an_openmp_runtime_of_its_own_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="found that it links to no shared one"):
        native.load(stand_in(tmp_path / "libdnnl.so.3", "abort"))
