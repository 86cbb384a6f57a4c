"""Small transformers models with random weights whose outputs and gradients carry signal."""

import torch
import transformers
from support.small_models import randomised
from torch import nn

VOCABULARY = 99
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    # At the default of 0.02, attention is uniform and GELU is linear.
    "initializer_range": 0.15,
}


def _masked_tokens(model):
    tokens = torch.randint(1, VOCABULARY, (4, 19))
    mask = (torch.arange(19) < torch.tensor([[19], [11], [17], [5]])).long()
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.roll(1, 0)}
    return randomised(model), batch


def _labelled_images(model, count, side, shift):
    """As initialised, the signal dies out within a few layers, and any candidate would pass.

    With weights that keep it alive, a deep random network is chaotic instead: bfloat16's own error
    grows as large as the signal. A `shift` towards the activations' linear part calms it.
    """
    images = torch.randn(count, 3, side, side) + 2 * torch.randn(count, 3, 1, 1)
    hooks = []
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.4, 0.6)
            if "reduce_1x1" not in name:  # MobileNet's bottlenecks have no activation
                nn.init.uniform_(module.bias, 0.9 * shift, 1.1 * shift)
            hooks.append(module.register_forward_pre_hook(_calibrate))
    with torch.no_grad():
        model.eval()(images)
    for hook in hooks:
        hook.remove()
    return model, {"pixel_values": images, "labels": torch.arange(count) % 10}


def _calibrate(norm, arguments):
    channels = arguments[0].transpose(0, 1).flatten(1)
    norm.running_mean.copy_(channels.mean(1))
    # Dividing by a spread far below the mean would magnify rounding errors.
    norm.running_var.copy_(channels.var(1) + 0.05 * channels.square().mean())


def albert():
    config = transformers.AlbertConfig(**_TEXT, embedding_size=16, hidden_dropout_prob=0.1)
    return _masked_tokens(transformers.AlbertForMaskedLM(config))


def deberta_v2():
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
    config = transformers.DebertaV2Config(**_TEXT, **relative, conv_kernel_size=3)
    return _masked_tokens(transformers.DebertaV2ForMaskedLM(config))


def mobilenet_v2():
    config = transformers.MobileNetV2Config(
        depth_multiplier=0.25, expand_ratio=2, finegrained_output=False, num_labels=10
    )
    return _labelled_images(
        transformers.MobileNetV2ForImageClassification(config), 8, 64, shift=1.3
    )


def levit():
    config = transformers.LevitConfig(
        image_size=64,
        hidden_sizes=[32, 48, 64],
        num_attention_heads=[2, 3, 4],
        depths=[1, 1, 1],
        key_dim=[8, 8, 8],
        num_labels=10,
    )
    return _labelled_images(transformers.LevitForImageClassification(config), 16, 64, shift=0.1)


def bert_classifier():
    config = transformers.BertConfig(**_TEXT)
    return randomised(transformers.BertForSequenceClassification(config))
