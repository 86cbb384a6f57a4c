"""One model of each family that the tuned ones leave out, with random weights."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
import transformers
from torch import Tensor, nn

from bench.workloads import Run, Workload


class _Wrapped(nn.Module):
    """Takes the named inputs by position, and gives the first output."""

    def __init__(self, model: nn.Module, *names: str, **options: object) -> None:
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        output = self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)
        return (output if isinstance(output, Tensor) else output[0],)


def _keeping_scale(model: nn.Module) -> nn.Module:
    """With the usual initialisation, a deep network's activations fade until nothing is checked."""
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        elif isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.running_var, 0.5, 1)
            nn.init.normal_(module.running_mean, std=0.1)
    return model


def _mobilenet() -> nn.Module:
    config = transformers.MobileNetV2Config(num_labels=1000)
    model = transformers.MobileNetV2ForImageClassification(config)
    return _Wrapped(_keeping_scale(model), "pixel_values")


def _convnext() -> nn.Module:
    config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)
    return _Wrapped(transformers.ConvNextForImageClassification(config), "pixel_values")


def _two_convolutions(inputs: int, outputs: int) -> nn.Module:
    layers = nn.Sequential()
    for channels in (inputs, outputs):
        layers.append(nn.Conv2d(channels, outputs, 3, padding=1, bias=False))
        layers.extend([nn.BatchNorm2d(outputs), nn.ReLU()])
    return layers


class _UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = 32, 64, 128
        self.down = nn.ModuleList(map(_two_convolutions, (3, *widths), widths))
        self.pool, self.bottom = nn.MaxPool2d(2), _two_convolutions(128, 256)
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[::-1])
        self.up = nn.ModuleList(_two_convolutions(2 * n, n) for n in widths[::-1])
        self.head = nn.Conv2d(32, 2, 1)
        _keeping_scale(self)

    def forward(self, image: Tensor) -> tuple[Tensor]:
        skipped = []
        for down in self.down:
            skipped.append(down(image))
            image = self.pool(skipped[-1])
        image = self.bottom(image)
        for enlarge, up in zip(self.enlarge, self.up, strict=True):
            image = up(torch.cat([skipped.pop(), enlarge(image)], 1))
        return (self.head(image),)


def _hifigan() -> nn.Module:
    model = transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig())
    return _Wrapped(_keeping_scale(model), "spectrogram")


def _wav2vec2() -> nn.Module:
    return _Wrapped(transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config()), "input_values")


def _whisper() -> nn.Module:
    model = transformers.WhisperModel(transformers.WhisperConfig())
    names = "input_features", "decoder_input_ids", "decoder_attention_mask"
    return _Wrapped(model, *names, use_cache=False)


def _vit() -> nn.Module:
    config = transformers.ViTConfig(
        hidden_size=384, num_attention_heads=6, intermediate_size=1536, num_labels=1000
    )
    model = transformers.ViTForImageClassification(config)
    return _Wrapped(model, "pixel_values", interpolate_pos_encoding=True)


class _Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(20_000, 128)
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(512, 17)

    def forward(self, tokens: Tensor) -> tuple[Tensor]:
        return (self.head(self.lstm(self.embedding(tokens))[0]),)


def _t5() -> nn.Module:
    model = transformers.T5Model(transformers.T5Config())
    return _Wrapped(model, "input_ids", "decoder_input_ids", use_cache=False)


def _answer(run: Run, inputs: tuple[Tensor, ...]) -> Tensor:
    return run(*inputs)[0].flatten()


def _workload(
    build: Callable[[], nn.Module],
    make: Callable[..., tuple[Tensor, ...]],
    sizes: Iterable[tuple[int, ...]],
    *dynamic_dims: list[int],
) -> Workload:
    requests = [make(*size) for size in sizes]
    return Workload(build, requests, _answer, requests[0], dynamic_dims, [], is_traced=True)


def _image(height: int, width: int) -> tuple[Tensor]:
    return (torch.randn(1, 3, height, width),)


def _tokens(*lengths: int) -> tuple[Tensor, ...]:
    return tuple(torch.randint(20_000, (1, length)) for length in lengths)


def _spectrogram(frames: int) -> tuple[Tensor]:
    return (torch.randn(1, frames, 80),)


def _waveform(samples: int) -> tuple[Tensor]:
    return (torch.randn(1, samples),)


def _speech_and_text(length: int) -> tuple[Tensor, ...]:
    """Whisper always hears 30 seconds."""
    return torch.randn(1, 80, 3000), *_tokens(length), torch.ones(1, length).long()


# Multiples of 32, since an export fixes MobileNetV2's padding for even sides.
_PHOTOS = (224, 256), (192, 224), (256, 320), (288, 224)
_SCANS = (128, 160), (176, 144), (96, 192)

FAMILIES: dict[str, Callable[[], Workload]] = {
    name: partial(_workload, *arguments)
    for name, arguments in {
        "MobileNetV2": (_mobilenet, _image, _PHOTOS * 3, [2, 3]),
        "ConvNeXt": (_convnext, _image, _PHOTOS, [2, 3]),
        "U-Net": (_UNet, _image, _SCANS, [2, 3]),
        "HiFi-GAN": (_hifigan, _spectrogram, [(23,), (12,), (34,)], [1]),
        "wav2vec2": (_wav2vec2, _waveform, [(23_456,), (14_000,), (31_000,)], [1]),
        "Whisper": (_whisper, _speech_and_text, [(12,), (41,)], [], [1], [1]),
        "ViT": (_vit, _image, _PHOTOS, [2, 3]),
        "LSTM": (_Tagger, _tokens, [(10 + 37 * n % 90,) for n in range(30)], [1]),
        "T5": (_t5, _tokens, [(20 + 37 * n % 90, 8 + 13 * n % 30) for n in range(6)], [1], [1]),
    }.items()
}
