"""GPT-2 as a careful PyTorch user writes it for speed: fused attention, one q/k/v product, a padded vocabulary."""

import math

import torch
from torch import nn
from torch.nn import functional


class Layer(nn.Module):
    def __init__(self, config) -> None:
        super().__init__()
        width, self.config = config.n_embd, config
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(config.resid_pdrop)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.config.n_head, -1)).permute(2, 0, 3, 1, 4)
        rate = self.config.attn_pdrop * self.training
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh")))


class LeanGpt2(nn.Module):
    def __init__(self, config) -> None:
        super().__init__()
        self.tokens = nn.Embedding(math.ceil(config.vocab_size / 128) * 128, config.n_embd)
        self.positions = nn.Embedding(config.n_positions, config.n_embd)
        layers = [Layer(config) for _ in range(config.n_layer)]
        self.body = nn.Sequential(nn.Dropout(config.embd_pdrop), *layers, nn.LayerNorm(config.n_embd))
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                shrink = math.sqrt(2 * config.n_layer) if name.endswith(("out", "down")) else 1
                nn.init.normal_(module.weight, std=0.02 / shrink)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """The mean loss."""
        hidden = self.body(self.tokens(ids) + self.positions.weight[: ids.shape[1]])
        targets = functional.pad(ids[:, 1:], (0, 1), value=-100)
        return functional.cross_entropy(functional.linear(hidden, self.tokens.weight).flatten(0, 1), targets.flatten())
