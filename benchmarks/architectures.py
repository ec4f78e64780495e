"""Thirty small, sound networks with random weights. Each maker gives a module and its input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

Made = tuple[nn.Module, dict[str, Any] | torch.Tensor]

_TEXT = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_SIZES = {"hidden_size": 32, "intermediate_size": 64}
_SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = {"num_key_value_heads": 2, "head_dim": 16}
_BOTH = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
_BOTH |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
_BOTH |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
_TRANSFORMERS: dict[str, dict[str, Any]] = {
    "bert": _SIZES,
    "roberta": _SIZES,
    "albert": _SIZES | {"embedding_size": 16},
    "distilbert": {"dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 2},
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2},
    "gpt_neox": _SIZES,
    "llama": _SIZES | _DECODER,
    "gemma2": _SIZES | _DECODER,
    "qwen3": _SIZES | _DECODER,
    "t5": {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 2, "num_heads": 2},
    "bart": _BOTH,
    "vit": _SIZES | {"image_size": 16, "patch_size": 4},
}


def _transformer(kind: str) -> Made:
    import transformers

    config = transformers.AutoConfig.for_model(kind, **_TEXT, **_TRANSFORMERS[kind])
    model, ids = transformers.AutoModel.from_config(config), torch.randint(2, 100, (2, 16))
    if kind == "vit":
        return model, {"pixel_values": torch.randn(2, 3, 16, 16)}
    mask = (torch.arange(16) < torch.tensor([[16], [13]])).long()
    decoded = {"decoder_input_ids": ids.flip(1)} if config.is_encoder_decoder else {}
    return model, {"input_ids": ids, "attention_mask": mask, **decoded}


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class _Gated(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * super().forward(x)


class _Recurrent(nn.Module):
    def __init__(self, cell: type[nn.Module]) -> None:
        super().__init__()
        self.cell = cell(16, 16)

    def forward(self, x: torch.Tensor) -> Any:
        state = None
        for step in x.unbind(1):
            state = self.cell(step, state)
        return state


def _stack(shape: tuple[int, ...], *layers: nn.Module) -> Made:
    return nn.Sequential(*layers), torch.randn(shape)


_ROWS, _TOKENS, _IMAGES = (32, 16), (4, 8, 16), (4, 8, 12, 12)
_conv, _linear = partial(nn.Conv2d, 8, 8, 3, padding=1), partial(nn.Linear, 16, 16)

ARCHITECTURES: dict[str, Callable[[], Made]] = {
    "mlp": lambda: _stack(_ROWS, _linear(), nn.ReLU(), _linear(), nn.ReLU(), _linear()),
    "deep mlp": lambda: _stack(_ROWS, *(_Residual(_linear(), nn.ReLU()) for _ in range(12))),
    "dropout": lambda: _stack(_ROWS, _linear(), nn.GELU(), nn.Dropout(), _linear()),
    "classifier": lambda: _stack(_ROWS, _linear(), nn.BatchNorm1d(16), nn.LogSoftmax(1)),
    "swiglu": lambda: _stack(_TOKENS, nn.RMSNorm(16), _Gated(_linear(), nn.SiLU()), _linear()),
    "glu": lambda: _stack(_TOKENS, nn.Linear(16, 32), nn.GLU(), nn.LayerNorm(16), nn.Mish()),
    "encoder": lambda: _stack(_TOKENS, nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)),
    "lstm": lambda: _stack((4, 3, 16), _Recurrent(nn.LSTMCell)),
    "gru": lambda: _stack((4, 3, 16), _Recurrent(nn.GRUCell)),
    "resnet": lambda: _stack(_IMAGES, _Residual(_conv(), nn.BatchNorm2d(8), nn.ReLU(), _conv())),
    "vgg": lambda: _stack(_IMAGES, _conv(), nn.ReLU(), nn.MaxPool2d(2), _conv(), nn.ReLU()),
    "mobilenet": lambda: _stack(_IMAGES, _conv(groups=8), nn.Hardswish(), nn.Conv2d(8, 8, 1)),
    "squeeze": lambda: _stack(
        _IMAGES, _conv(), _Gated(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Sigmoid())
    ),
    "unet": lambda: _stack(
        _IMAGES, _conv(stride=2), nn.GroupNorm(2, 8), nn.SiLU(), nn.Upsample(scale_factor=2)
    ),
    "generator": lambda: _stack(_IMAGES, nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.Tanh()),
    "style": lambda: _stack(_IMAGES, _conv(), nn.InstanceNorm2d(8), nn.LeakyReLU(), _conv()),
    "upscaler": lambda: _stack(_IMAGES, _conv(), nn.PReLU(), nn.PixelShuffle(2)),
    "wavenet": lambda: _stack(
        _TOKENS, _Residual(nn.Conv1d(8, 8, 3, padding=2, dilation=2), nn.Softplus()), nn.ELU()
    ),
} | {kind: partial(_transformer, kind) for kind in _TRANSFORMERS}
