"""A Llama on the fused ops. Run it to train a small one for a few steps on a GPU.

Its parameters have the names of `transformers.LlamaForCausalLM`'s `model`, so it loads that state dict.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import triton_ops


@dataclass
class Config:
    vocab_size: int = 32000
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_hidden_layers: int = 4
    num_attention_heads: int = 8
    num_key_value_heads: int = 2
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


class AddNorm(nn.RMSNorm):
    def __init__(self, config: Config) -> None:
        super().__init__(config.hidden_size, config.rms_norm_eps)

    def after(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        if residual is None:
            return triton_ops.rms_norm(x, self.normalized_shape, self.weight, self.eps), x
        return triton_ops.add_rms_norm(x, residual, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        size, shared = config.hidden_size, config.num_key_value_heads * config.head_size
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(size, each, bias=False) for each in (size, shared, shared, size)
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = (
            each(x).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2)
            for each in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = triton_ops.rope(q, cos, sin), triton_ops.rope(k, cos, sin)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def _down(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.down_proj(triton_ops.swiglu(gate, up))

    def forward(self, x: Tensor) -> Tensor:
        # `down_proj` would keep swiglu's result. The checkpoint runs swiglu again instead, but no matmul.
        return checkpoint(
            self._down, self.gate_proj(x), self.up_proj(x), use_reentrant=False, preserve_rng_state=False
        )


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = AddNorm(config), Attention(config)
        self.post_attention_layernorm, self.mlp = AddNorm(config), MLP(config)

    def forward(self, x: Tensor, residual: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Its result is yet to be added to the residual, which the next norm does."""
        x, residual = self.input_layernorm.after(x, residual)
        x, residual = self.post_attention_layernorm.after(self.self_attn(x, cos, sin), residual)
        return self.mlp(x), residual


class Llama(nn.Module):
    """The head shares the embedding's weight."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.norm = config, AddNorm(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        nn.init.normal_(self.embed_tokens.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        """The mean loss of predicting each next token."""
        x, residual, size = triton_ops.embedding(ids, self.embed_tokens.weight), None, self.config.head_size
        rates = self.config.rope_theta ** -(torch.arange(0, size, 2, device=x.device) / size)
        angles = torch.outer(torch.arange(ids.shape[1], device=x.device), rates).repeat(1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x, residual = layer(x, residual, cos, sin)
        targets = functional.pad(ids[:, 1:], (0, 1), value=-100)
        return triton_ops.linear_cross_entropy(
            self.norm.after(x, residual)[0], self.embed_tokens.weight, targets
        )


def main() -> None:
    model = Llama(Config()).to("cuda", torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    ids = torch.randint(model.config.vocab_size, (8, 512), device="cuda")
    for step in range(20):
        (loss := model(ids)).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")
    print(triton_ops.report())


if __name__ == "__main__":
    main()
