"""Real models from Hugging Face. The two larger ones run under the long profile."""

import os

import pytest
import torch
import transformers
from support.routes import has, on_default_kernels
from support.small_models import assert_same

import primcache

large = pytest.mark.skipif(
    os.environ.get("HYPOTHESIS_PROFILE") != "long", reason="a large download: long profile only"
)


def test_minilm_embeds_unpadded_texts(accelerate):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).eval()
    texts = ["A short one.", "Shapes keep changing, and the cache has to cope. " * 9]
    batches = [tokenizer(text, return_tensors="pt") for text in texts]
    with torch.no_grad():
        expected = [model(**batch).last_hidden_state for batch in batches]
        fast = accelerate(model)
        for batch, hidden in zip(batches, expected, strict=True):
            with on_default_kernels(linears=37):
                assert_same(fast(**batch).last_hidden_state, hidden)


@large
@pytest.mark.parametrize("entry", ["optimize", "backend"])
def test_distilgpt2_decodes_the_same_tokens(entry):
    name = "distilbert/distilgpt2"
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The cache", return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    options = {"max_new_tokens": 20, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(**prompt, **options)
    if entry == "optimize":
        primcache.optimize(model)
    else:
        model.forward = torch.compile(model.forward, backend="primcache", dynamic=True)
    with on_default_kernels(linears=20 * 25):
        assert torch.equal(model.generate(**prompt, **options), expected)


@large
def test_resnet50_at_changing_sizes(accelerate):
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    images = [torch.randn(1, 3, height, width) for height, width in ((224, 200), (181, 250))]
    with torch.no_grad():
        expected = [model(image).logits for image in images]
        fast = accelerate(model)
        for image, logits in zip(images, expected, strict=True):
            with on_default_kernels(linears=1) as recording:
                assert_same(fast(image).logits, logits)
            kernels = [event.impl for event in recording.events if event.op == "conv2d"]
            assert len(kernels) == 53
            assert ("primcache:winograd" in kernels) == has("AVX2")
