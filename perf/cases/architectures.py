"""Unmodified `transformers` models, built from configs, and one step of each."""

from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

Batch = dict[str, Tensor]


class Architecture(NamedTuple):
    model: str
    """Its class in transformers."""
    full: dict[str, Any]
    tiny: dict[str, Any]
    full_batch: tuple[int, ...]
    tiny_batch: tuple[int, ...]


def _decoder(hidden: int, wide: int, layers: int, heads: int, vocabulary: int, **more: int) -> dict[str, Any]:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads vocab_size".split()
    return (
        dict(zip(names, (hidden, wide, layers, heads, vocabulary)))
        | {"num_key_value_heads": heads // 2}
        | more
    )


def _mamba(hidden: int, heads: int, layers: int, state: int, chunk: int, vocabulary: int) -> dict[str, Any]:
    names = "hidden_size num_heads num_hidden_layers state_size chunk_size vocab_size".split()
    sizes = dict(zip(names, (hidden, heads, layers, state, chunk, vocabulary)))
    return sizes | {"head_dim": 2 * hidden // heads, "n_groups": 1}


_IMAGES, _TINY_IMAGES = (128, 3, 224, 224), (2, 3, 16, 16)
_TINY_SWIN = {
    "image_size": 16,
    "patch_size": 2,
    "embed_dim": 8,
    "depths": [2],
    "num_heads": [2],
    "window_size": 4,
}
ARCHITECTURES = {
    "Mamba2": Architecture(
        "Mamba2ForCausalLM",
        _mamba(1024, 32, 2, 128, 256, 32768),
        _mamba(16, 2, 1, 4, 4, 50),
        (2, 2048),
        (2, 10),
    ),
    "Swin": Architecture("SwinForImageClassification", {}, _TINY_SWIN, _IMAGES, _TINY_IMAGES),
    "ConvNeXt": Architecture(
        "ConvNextForImageClassification",
        {},
        {
            "num_stages": 2,
            "hidden_sizes": [8, 16],
            "depths": [1, 1],
            "patch_size": 2,
            "layer_scale_init_value": 0.5,
        },
        _IMAGES,
        _TINY_IMAGES,
    ),
    "Llama": Architecture(
        "LlamaForCausalLM", _decoder(2048, 5632, 4, 16, 32000), _decoder(16, 24, 1, 2, 50), (4, 2048), (2, 8)
    ),
    "Mixtral": Architecture(
        "MixtralForCausalLM",
        _decoder(1024, 2816, 2, 8, 32000, num_local_experts=8),
        _decoder(16, 24, 1, 2, 50, num_local_experts=3),
        (4, 2048),
        (2, 8),
    ),
}


def build(name: str, device: str, *, tiny: bool, dtype: torch.dtype = torch.float32) -> tuple[Any, Batch]:
    """The model in training mode, and a batch with labels."""
    architecture = ARCHITECTURES[name]
    kind, shape = (
        getattr(transformers, architecture.model),
        architecture.tiny_batch if tiny else architecture.full_batch,
    )
    sizes = architecture.tiny if tiny else architecture.full
    torch.manual_seed(0)
    with torch.device(device):
        model = kind(
            kind.config_class(**sizes, **({"num_labels": 10 if tiny else 1000} if shape[2:] else {}))
        )
        if shape[2:]:
            batch = {"pixel_values": torch.randn(shape).to(dtype), "labels": torch.randint(10, shape[:1])}
        else:
            batch = dict.fromkeys(("input_ids", "labels"), torch.randint(sizes["vocab_size"], shape))
            model.config.use_cache = False
    return model.to(dtype).train(), batch


def training_step(model: Any, batch: Batch) -> Tensor:
    """Forward and backward. It gives the loss."""
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return loss.detach()


def sampling_step(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Top-k and then top-p, as `generate` does them. It gives the probabilities and the tokens."""
    for warper in (transformers.TopKLogitsWarper(50), transformers.TopPLogitsWarper(0.9)):
        logits = warper(None, logits)
    probabilities = logits.softmax(-1)
    return probabilities, torch.multinomial(probabilities, 1)
