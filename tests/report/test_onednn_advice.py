"""Each finding on oneDNN's own lines goes once its advice is followed."""

import pytest
import torch
from support.processes import run_python
from support.verbose_logs import EXEC_MS, conv, kinds, onednn_log, only, read_log, relu, reorder
from torch.backends import mkldnn


@pytest.fixture
def figures_of(capfd, tmp_path):
    """The report on what torch's oneDNN prints during some work."""

    def figures(work, *arguments, level=2):
        capfd.readouterr()
        with mkldnn.verbose(level):
            work(*arguments)
        return read_log(tmp_path, capfd.readouterr().out.encode()).to_dict()

    return figures


LSTM = """
import torch
layer, steps = torch.nn.LSTM(16, 16), torch.ones(5, 2, 16)
for has_gradients, has_onednn in (True, True), (False, True), (True, False):
    torch.backends.mkldnn.enabled = has_onednn
    with torch.set_grad_enabled(has_gradients):
        layer(steps)
    print("next", flush=True)
"""


@pytest.mark.heavy
def test_each_of_three_changes_ends_a_reference_kernel(tmp_path):
    def passes(isa):
        logs = run_python(LSTM, ONEDNN_VERBOSE="2", ONEDNN_MAX_CPU_ISA=isa).stdout.split("next\n")
        return [read_log(tmp_path, log.encode()).to_dict() for log in logs[:3]]

    training, inference, by_torch = passes("AVX2")
    assert "torch.no_grad()" in only(training, "reference-kernel")["advice"]
    assert "ONEDNN_MAX_CPU_ISA" in only(passes("SSE41")[1], "reference-kernel")["advice"]
    assert inference["onednn"]["executions"]
    assert "reference-kernel" not in kinds(inference) + kinds(by_torch)


def test_level_2_ends_the_lack_of_cache_lines(figures_of):
    operands = torch.ones(2, 16, 32, 32), torch.ones(16, 16, 3, 3)
    assert "=2" in only(figures_of(torch.conv2d, *operands, level=1), "no-cache-lines")["advice"]
    assert "no-cache-lines" not in kinds(figures_of(torch.conv2d, *operands))


def test_a_fixed_thread_count_ends_repeated_builds(figures_of):
    def serve(counts, channels):
        for count in counts:
            torch.set_num_threads(count)
            for width in (40, 41, 42) * 2:
                torch.conv2d(torch.ones(2, channels, 32, width), torch.ones(16, channels, 3, 3))

    assert "thread count" in only(figures_of(serve, (1, 2, 3), 23), "repeated-builds")["advice"]
    assert figures_of(serve, (1, 1, 1), 29)["onednn"]["repeated_misses"] == 0


def test_a_version_with_a_cache_ends_repeated_builds(tmp_path):
    log = ["dnnl_verbose,info,DNNL v1.1.0 (commit 0)"]
    log += [f"dnnl_verbose,{step},{conv()},1" for step in ("create", "exec")] * 9
    assert "1.5 or later" in only(read_log(tmp_path, log).to_dict(), "repeated-builds")["advice"]
    assert kinds(read_log(tmp_path, onednn_log([conv()] * 9, dialect="1.5")).to_dict()) == []


def test_a_larger_batch_ends_the_finding_on_weights_in_training(tmp_path):
    def figures(batch):
        step = [reorder("32x16x3x3", target="ABcd8b8a"), conv(batch=batch)]
        log = onednn_log([*step, conv(batch=batch, kind="backward_weights")] * 5)
        slower = f",{EXEC_MS * batch}"
        timed = [each.replace(f",{EXEC_MS}", slower) if "conv" in each else each for each in log]
        return read_log(tmp_path, timed).to_dict()

    assert "larger batch" in only(figures(1), "weight-reorders")["advice"]
    assert kinds(figures(32)) == []


def test_changing_the_layout_only_at_the_ends_ends_reorders(tmp_path):
    there, back = reorder("2x12x64x64", "acbd", "abcd"), reorder("2x12x64x64", "abcd", "acbd")
    layer = relu("2x12x64x64")
    figures = read_log(tmp_path, onednn_log([there, layer, back] * 8)).to_dict()
    assert "one layout" in only(figures, "reorders")["advice"]
    assert kinds(read_log(tmp_path, onednn_log([there, *[layer] * 8, back])).to_dict()) == []


def test_converting_once_ends_reorders_that_copy(figures_of):
    values = torch.ones(2, 8, 64, 64).permute(0, 3, 1, 2)

    def serve(is_followed):
        held = values.to_mkldnn()
        for _ in range(8):
            held = (held if is_followed else values.to_mkldnn()).relu()

    assert only(figures_of(serve, False), "reorders")["advice"].startswith("These copy")
    assert "reorders" not in kinds(figures_of(serve, True))
