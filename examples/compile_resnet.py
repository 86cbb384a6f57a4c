"""Runs ResNet-50 at changing image sizes through the compile backend. Needs the ``hf`` extra."""

import sys

import torch
from transformers import ResNetConfig, ResNetForImageClassification

import primcache

if "--small" in sys.argv:  # random weights, and no download
    model = ResNetForImageClassification(ResNetConfig(hidden_sizes=[32, 64], depths=[1, 1]))
else:
    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
compiled = torch.compile(model.eval(), backend="primcache", dynamic=True)

with torch.inference_mode():
    for height, width in ((224, 256), (240, 200), (256, 320)):
        images = torch.randn(2, 3, height, width)
        difference = (compiled(images).logits - model(images).logits).abs().max()
        print(f"{height}x{width}: at most {difference:.1e} from eager")
print(primcache.stats())
