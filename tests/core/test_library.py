"""What only a new process can show: how the library is found, and what oneDNN itself prints."""

from support.processes import run_python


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
    assert "pip install onednn-cpu-gomp" in finished.stderr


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
