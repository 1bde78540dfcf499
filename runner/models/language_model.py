"""A decoder-only Transformer."""

import torch.nn.functional as F
from torch import Tensor, nn

from runner.models.transformer import Block, token_embedding


class LanguageModel(nn.Module):
    """The logits of the token after each token. The embedding is also the output layer."""

    def __init__(
        self,
        vocabulary_size: int,
        *,
        width: int,
        heads: int,
        hidden: int,
        layers: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.embedding = token_embedding(vocabulary_size, width)
        self.blocks = nn.ModuleList(
            Block(width, heads, hidden, dropout, causal=True) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x)
        return F.linear(self.norm(x), self.embedding.weight)
