"""Steps of further public models, which show whether gains carry over from those of `models.py`."""

from collections.abc import Callable
from typing import Any

import torch

from perf.cases.models import Step, classifier, graph, images, language, pretrained_shape, tokens, train


def _inference(model: Any, *inputs: Any) -> Step:
    model = model.to("cuda", torch.bfloat16).eval()
    inputs = tuple(x.bfloat16() if x.is_floating_point() else x for x in inputs)
    return torch.no_grad()(lambda: model(*inputs))


def _timm(name: str) -> Any:
    import timm

    return timm.create_model(name).to("cuda", memory_format=torch.channels_last)


def gpt2() -> Step:
    return language("GPT2LMHeadModel", 16, 1024, n_layer=4)


def t5() -> Step:
    model = pretrained_shape("T5ForConditionalGeneration", num_layers=3, decoder_start_token_id=0)
    ids = tokens(model.config.vocab_size, 32, 512)
    return train(model, lambda: model(ids, labels=ids).loss)


def wav2vec2_inference() -> Step:
    return _inference(
        pretrained_shape("Wav2Vec2Model", num_hidden_layers=6), torch.randn(32, 160_000, device="cuda")
    )


def segformer() -> Step:
    model = pretrained_shape("SegformerForSemanticSegmentation", num_labels=19)
    x, labels = images(16, 512), tokens(19, 16, 512, 512)
    return train(model, lambda: model(x, labels=labels).loss)


def efficientnet() -> Step:
    return classifier(_timm("efficientnet_b0"), images(256, 224, channels_last=True))


def vit() -> Step:
    return classifier(_timm("vit_small_patch16_224"), images(256, 224))


def regnety_inference() -> Step:
    return _inference(_timm("regnety_032"), images(256, 224, channels_last=True))


def unet_inference() -> Step:
    import diffusers

    with torch.device("cuda"):
        model = diffusers.UNet2DConditionModel(cross_attention_dim=768)
        return _inference(model, torch.randn(8, 4, 64, 64), torch.tensor([10]), torch.randn(8, 77, 768))


def sage() -> Step:
    from torch_geometric.nn import GraphSAGE

    return graph(GraphSAGE(128, 256, 3, 40), 170_000, 2_400_000)


MODELS: dict[str, Callable[[], Step]] = {
    each.__name__: each
    for each in (
        gpt2,
        t5,
        wav2vec2_inference,
        segformer,
        efficientnet,
        vit,
        regnety_inference,
        unet_inference,
        sage,
    )
}
