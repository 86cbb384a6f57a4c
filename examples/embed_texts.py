"""Embeds unpadded texts with MiniLM, one at a time. Needs the ``hf`` extra."""

import torch
from transformers import AutoModel, AutoTokenizer

import primcache

NAME = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "Why is my model slow when the input length changes?"
PASSAGES = [
    "Each new sequence length makes the library build another kernel, which takes time.",
    "Sourdough needs a long, cool rise.",
    "The night train to Vienna leaves from platform nine at a quarter past eight.",
]

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = primcache.optimize(AutoModel.from_pretrained(NAME).eval())


@torch.inference_mode()
def embed(text):
    hidden = model(**tokenizer(text, return_tensors="pt")).last_hidden_state
    return torch.nn.functional.normalize(hidden[0].mean(0), dim=0)


question = embed(QUESTION)
for score, passage in sorted(((embed(text) @ question, text) for text in PASSAGES), reverse=True):
    print(f"{score:5.2f}  {passage}")
print(primcache.explain(model).splitlines()[0])
print(primcache.stats())
