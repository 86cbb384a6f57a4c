"""Self-attention as an integrator would write it: packed weights, fusion, in-place softmax."""

import torch
from torch import nn

import primcache


class Attention:
    def __init__(self, original: nn.MultiheadAttention):
        self.heads, self.scale = original.num_heads, original.head_dim**-0.5
        self.project_in = primcache.pack(original.in_proj_weight), original.in_proj_bias
        self.project_out = primcache.pack(original.out_proj.weight), original.out_proj.bias

    def __call__(self, tokens):
        """``tokens + attention(tokens)``, for tokens by width."""
        projected = primcache.linear(tokens, *self.project_in)
        query, key, value = projected.view(len(tokens), 3, self.heads, -1).permute(1, 2, 0, 3)
        scores = primcache.matmul(query, key.mT)
        mixed = primcache.matmul(primcache.softmax_(scores, scale=self.scale), value)
        return primcache.linear(
            mixed.transpose(0, 1).flatten(1), *self.project_out, residual=tokens
        )


original = nn.MultiheadAttention(384, 12).eval()
attention = Attention(original)
with torch.inference_mode():
    for length in (17, 64, 17, 101):
        tokens = torch.randn(length, 384)
        expected = tokens + original(tokens, tokens, tokens)[0]
        torch.testing.assert_close(attention(tokens), expected)
print(primcache.stats())
