import inspect
import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from click.testing import CliRunner
from support.processes import run_python

import primcache
from primcache.accuracy import _hub
from primcache.cli import main

MODULE = """
import torch
from primcache.accuracy import Tolerance

def make():
    print("loading")
    return torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh()), (torch.randn(16, 8),)

def only_a_model():
    return make()[0]

def bare_input():
    return make()[0], torch.randn(16, 8)

def broken():
    raise OSError("no weights")

def doubled(model):
    model[0].register_forward_hook(lambda module, args, output: output * 2)
    return model

def overflowing(model):
    return lambda x: model(x) / 0

def crashing(model):
    raise RuntimeError("out of order")

EXCUSES = [Tolerance("output", atol=1, reason="doubled on purpose")]
"""

TEXT = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SEQ2SEQ = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
IMAGE = {"num_channels": 1, "embedding_size": 4, "hidden_sizes": [8], "depths": [1]}


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("my_models", None)


def check(*arguments):
    return CliRunner().invoke(main, ["check", *arguments], catch_exceptions=False)


def check_as_json(*arguments):
    finished = check(*arguments, "--format", "json")
    result = json.loads(finished.stdout, parse_constant=pytest.fail)
    assert finished.exit_code == (0 if result["status"] == "pass" else 1)
    return result


@pytest.mark.parametrize("target", ["my_models:make", "my_models.py:make"])
def test_a_factory_in_the_current_directory_passes(target):
    finished = check(target)
    lines = finished.stdout.splitlines()
    assert finished.exit_code == 0
    assert lines[0] == "pass: 1 of 1 tensors pass against float64"
    assert lines[1] == "calls in primcache: 1; fallbacks: none"
    assert lines[4].split()[:2] == ["output", "pass"]


def test_a_failure_names_the_tensor_and_the_module():
    finished = check("my_models:make", "--candidate", "my_models:doubled")
    assert finished.exit_code == 1
    assert "output: expected rms error of at most" in finished.stdout
    assert "First module whose output went wrong: 0" in finished.stdout


def test_json_holds_the_figures_and_is_the_same_every_time():
    result = check_as_json("my_models:make", "--candidate", "my_models:doubled")
    (failure,) = result["failures"]
    assert (result["status"], result["first_module"]) == ("fail_accuracy", "0")
    assert (failure["name"], failure["rule"]) == ("output", "rms")
    assert failure["figures"]["rms_error"] > failure["figures"]["rms_allowed"]
    assert result == check_as_json("my_models:make", "--candidate", "my_models:doubled")


def test_json_stays_valid_with_infinite_outputs():
    result = check_as_json("my_models:make", "--candidate", "my_models:overflowing")
    assert result["failures"][0]["rule"] == "infinity"


@pytest.mark.parametrize("option", ["--dtype", "--autocast"])
def test_training_and_precision_reach_the_check(option):
    result = check_as_json("my_models:make", "--training", option, "bfloat16")
    figures = {each["name"]: each["figures"] for each in result["comparisons"]}
    assert result["status"] == "pass"
    assert list(figures) == ["output", "loss", "0.weight.grad", "0.bias.grad"]
    assert figures["output"]["rms_eager_error"] > 1e-4


def test_the_compile_backend_can_be_the_candidate():
    result = check_as_json("my_models:make", "--candidate", "compile")
    assert result["status"] == "pass"
    assert result["onednn_calls"] > 0


def test_tolerances_come_from_a_module():
    options = "--candidate", "my_models:doubled", "--tolerances", "my_models:EXCUSES"
    result = check_as_json("my_models:make", *options)
    assert result["status"] == "pass"
    assert result["comparisons"][0]["tolerance"]["reason"] == "doubled on purpose"


def test_a_crash_is_a_status_with_its_traceback():
    finished = check("my_models:make", "--candidate", "my_models:crashing")
    assert finished.exit_code == 1
    assert finished.stdout == "fail_to_run: the candidate raised RuntimeError: out of order\n"
    assert "in crashing" in finished.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("my_models", "expected MODULE:FACTORY or hf:NAME, got 'my_models'"),
        ("hf:", "expected MODULE:FACTORY or hf:NAME"),
        ("absent:make", "No module named 'absent'"),
        ("my_models:absent", "no attribute 'absent'"),
        ("my_models:broken", "OSError: no weights"),
        ("my_models:only_a_model", "to return (model, inputs), got Sequential"),
        ("my_models:bare_input", "a tuple or a dict of arguments, got Tensor"),
        ("my_models:make --candidate inductor", "optimize, compile or MODULE:FUNCTION"),
        ("my_models:make --tolerances my_models:make", "a list of Tolerance"),
        ("my_models:make --dtype int8", "bfloat16"),
        ("my_models:make --exclude typo", "got 'typo'"),
        ("my_models:make --texts my_models.py", "of the form hf:NAME"),
        ("hf:. --texts absent.txt", "absent.txt"),
        ("hf:.", "could not load ."),
    ],
)
def test_bad_arguments_exit_with_2(arguments, message):
    finished = check(*arguments.split())
    assert finished.exit_code == 2
    assert message in finished.stderr
    assert finished.stdout == ""


@pytest.mark.parametrize(
    ("architecture", "settings", "tensor"),
    [
        ("BertModel", {**TEXT, "max_position_embeddings": 16}, "output.last_hidden_state"),
        ("BertForSequenceClassification", TEXT, "output.loss"),
        ("GPT2LMHeadModel", TEXT, "output.loss"),
        ("T5ForConditionalGeneration", SEQ2SEQ, "output.loss"),
        ("ResNetForImageClassification", IMAGE, "output.loss"),
    ],
)
def test_a_hugging_face_model_gets_inputs_of_its_kind(architecture, settings, tensor):
    model_class = getattr(transformers, architecture)
    model_class(model_class.config_class(**settings)).save_pretrained("saved")
    result = check_as_json("hf:saved", "--training")
    assert (result["status"], result["method"]) == ("pass", "fp64"), result["failures"]
    assert result["onednn_calls"] > 0
    assert tensor in [each["name"] for each in result["comparisons"]]


def test_a_causal_models_cache_is_judged():
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**TEXT)).save_pretrained("saved")
    names = [each["name"] for each in check_as_json("hf:saved")["comparisons"]]
    assert any(name.endswith("layers.0.keys") for name in names)


def test_help_imports_no_torch():
    finished = run_python("""
        import sys
        from primcache.cli import main

        main(["check", "--help"], standalone_mode=False)
        assert "torch" not in sys.modules
    """)
    assert "hf:NAME" in finished.stdout


def test_each_option_of_optimize_has_a_flag():
    options = set(inspect.signature(primcache.optimize).parameters) - {"model"}
    assert options <= {parameter.name for parameter in main.commands["check"].params}


WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz模"]
TEXTS = [" ".join(WORDS[5 + at : 7 + at + at % 9]) for at in range(25)] + ["a " * 99]


def save(architecture, with_tokenizer=True):
    torch.manual_seed(0)
    cls = getattr(transformers, architecture)
    cls(cls.config_class(**TEXT, max_position_embeddings=16)).save_pretrained("saved")
    if with_tokenizer:
        vocabulary = {word: number for number, word in enumerate(WORDS)}
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained("saved")
    Path("mine.txt").write_text("\n".join(TEXTS), "utf-8")


def test_an_encoder_is_judged_on_the_users_texts_with_every_option(monkeypatch):
    save("BertModel")
    options = (
        "--precision=int8",
        "--freeze",
        "--skip-padding",
        "--exclude=pooler",
        "--texts=mine.txt",
    )
    whole = check_as_json("hf:saved", *options)
    assert whole["status"] == "pass"
    assert whole["options"] == {
        "precision": "int8",
        "freeze": True,
        "skip_padding": True,
        "exclude": ["pooler"],
    }
    figures = whole["embeddings"]["figures"]
    assert (figures["texts"], figures["neighbours"]) == (len(TEXTS), 10)
    assert 0.99 < figures["cosine"] < 1 - 1e-12

    monkeypatch.setattr(_hub, "_POSITIONS", 150)
    Path("mine.txt").write_bytes("\r\n\r\n".join(TEXTS).encode("utf-16"))
    in_batches = check_as_json("hf:saved", *options)
    assert in_batches["onednn_calls"] > whole["onednn_calls"]
    assert in_batches["embeddings"]["figures"] == pytest.approx(figures)


def test_logits_are_judged_over_the_rows_of_all_batches():
    save("BertForMaskedLM")
    result = check_as_json("hf:saved", "--precision=int8", "--skip-padding", "--texts=mine.txt")
    (logits,) = result["comparisons"]
    assert logits["figures"]["rows"] == sum(min(14, len(it.split()) + 2) for it in TEXTS)
    assert result["embeddings"] is None


def test_a_fault_in_a_later_batch_fails(monkeypatch):
    save("BertModel")
    monkeypatch.setattr(_hub, "_POSITIONS", 200)
    Path("my_models.py").write_text(
        "def wrong_when_short(model):\n"
        "    factor = lambda output: 1 if output.shape[1] == 14 else 2\n"
        "    model.embeddings.register_forward_hook(lambda _, __, it: it * factor(it))\n"
        "    return model\n"
    )
    result = check_as_json("hf:saved", "--texts=mine.txt", "--candidate=my_models:wrong_when_short")
    assert (result["status"], result["first_module"]) == ("fail_accuracy", "embeddings")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n \n", "got none"), (b"caf\xe9 au lait", "as UTF-8"), (b"a b", "a tokenizer")],
)
def test_texts_that_cannot_be_used_exit_with_2(content, message):
    save("BertModel", with_tokenizer=False)
    Path("mine.txt").write_bytes(content)
    finished = check("hf:saved", "--texts", "mine.txt")
    assert finished.exit_code == 2
    assert message in finished.stderr
