"""Judges any candidate for a model against eager and a float64 run, the golden.

Each run has its own copies and the same random numbers. Skipped padding is left out, and so are
agreed mask values of magnitude 9,984 or more, since anything would pass at their scale. In
training, the loss is the model's own, or else the outputs' Huber distance from fixed noise.

Integers, booleans and text must be eager's or the golden's. NaN and infinities must be where
eager has them, unless only eager overflows. For other numbers, the allowed error is
``4 * max(eager's error, floor * size of the golden)``. The floor is there because eager can be
exact by luck, and kernels sum in other orders. It is 8 epsilons for ``rms`` and 32 for ``max``
in float32, and half an epsilon if the tensor, autocast, a parameter or an input has 16 bits.
Before a tensor fails, eager's error is sampled on up to 8 slightly moved copies, so a failure
takes about 23 runs and a pass 4. Where eager's own error is as large as the values, a note says so.

Without a golden, and at a lower precision, a tensor is compared with eager's by ``cosine`` and
``norm``. A gradient that is zero in theory fails those, and needs an ``atol``. At a lower
precision, ``logits`` are judged by their mean KL divergence in nats and by their first choice,
where logits within 0.1 count as a tie. Finding the costliest layers takes a forward pass for each.

An encoder's embeddings are its ``sentence_embedding``, or else the masked mean of its
``last_hidden_state``, and each text has up to ten neighbours. Over several batches, a tensor is
judged by its worst one, and logits and embeddings over all of them.

The first module that went wrong is found with hooks, which can prevent fusion.
"""

from primcache.accuracy._check import check
from primcache.accuracy._result import Comparison, LayerCost, Result
from primcache.accuracy._tolerance import Tolerance

__all__ = ["Comparison", "LayerCost", "Result", "Tolerance", "check"]
