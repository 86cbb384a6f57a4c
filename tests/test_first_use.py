from support.processes import run_python


def test_threads_may_race_to_load_the_public_names():
    run_python("""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import torch
        import primcache

        names = ["softmax", "matmul", "mish", "add", "conv2d", "layer_norm", "exp", "optimize"]
        start = threading.Barrier(len(names))

        def load(name):
            start.wait()
            return getattr(primcache, name).__name__

        with ThreadPoolExecutor(len(names)) as pool:
            assert list(pool.map(load, names)) == names
    """)
