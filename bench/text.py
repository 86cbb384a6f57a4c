"""English prose that comes with Python: its own reference, as ``help()`` shows it."""

import re
from pydoc_data.topics import topics

import transformers
from torch import Tensor


def tokens(model: str, count: int = 8192) -> Tensor:
    """The first `count` tokens of the paragraphs that hold nothing but sentences."""
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    prose = (" ".join(part.split()) for part in paragraphs if re.match(r"[A-Z][^=*|]{200,}$", part))
    tokenize = transformers.AutoTokenizer.from_pretrained(model)
    whole = "\n".join(dict.fromkeys(prose))
    return tokenize(whole, return_tensors="pt", truncation=True, max_length=count).input_ids[0]
