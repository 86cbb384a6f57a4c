import copy

import pytest
import torch
from support.model_families import VOCABULARY, bert_classifier

import primcache

STEPS = 50


def unpadded_batches():
    """Every batch has another length. A text's class is the end of the vocabulary that it uses."""
    for length in (torch.randperm(STEPS) + 6).tolist():
        labels = torch.randint(2, (int(torch.randint(4, 9, ())),))
        tokens = torch.randint(1, 11, (len(labels), length)) + labels[:, None] * (VOCABULARY - 11)
        yield {"input_ids": tokens, "labels": labels}


def fine_tune(model, batches, autocast):
    """The loss at each step, and the loss in eval mode after every tenth."""
    torch.manual_seed(1)
    # Fused steps don't move the version counter, so evaluation could meet stale packed weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    mixed = torch.autocast("cpu", autocast, enabled=bool(autocast))
    losses, evaluations = [], []
    for step, batch in enumerate(batches, 1):
        with mixed:
            loss = model.train()(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step % 10 == 0:
            with mixed, torch.no_grad():
                evaluations.append(model.eval()(**batches[0]).loss.item())
    return torch.tensor(losses + evaluations)


@pytest.mark.parametrize(("autocast", "rtol"), [(None, 1e-4), (torch.bfloat16, 0.1)])
def test_fifty_steps_on_unpadded_batches_track_eagers_loss(autocast, rtol):
    eager, batches = bert_classifier(), list(unpadded_batches())
    optimized = primcache.optimize(copy.deepcopy(eager))
    expected = fine_tune(eager, batches, autocast)
    before = primcache.stats()
    actual = fine_tune(optimized, batches, autocast)
    spent = primcache.stats() - before

    assert actual.isfinite().all()
    assert all(parameter.isfinite().all() for parameter in optimized.parameters())
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=0)
    assert actual[STEPS - 10 : STEPS].mean() < actual[:10].mean() / 4
    products = STEPS * sum(isinstance(each, torch.nn.Linear) for each in eager.modules())
    assert not spent.fallbacks
    assert spent.calls > 2 * products
