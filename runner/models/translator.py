"""An encoder-decoder Transformer."""

import torch.nn.functional as F
from torch import Tensor, nn

from runner.models.dropout import Dropout
from runner.models.transformer import Block, Cache, token_embedding


class Translator(nn.Module):
    """Scores each next target token. The target embedding is also the output layer."""

    def __init__(
        self,
        source_size: int,
        target_size: int,
        *,
        width: int,
        heads: int,
        hidden: int,
        encoder_layers: int,
        decoder_layers: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.scale = width**0.5
        self.source_embedding = token_embedding(source_size, width)
        self.target_embedding = token_embedding(target_size, width)
        self.dropout = Dropout(dropout)
        self.encoder = nn.ModuleList(
            Block(width, heads, hidden, dropout) for _ in range(encoder_layers)
        )
        self.decoder = nn.ModuleList(
            Block(width, heads, hidden, dropout, causal=True, cross=True)
            for _ in range(decoder_layers)
        )
        self.encoder_norm = nn.LayerNorm(width)
        self.decoder_norm = nn.LayerNorm(width)

    def forward(
        self,
        source: Tensor,
        source_mask: Tensor,
        previous: Tensor,
        cache: Cache | None = None,
        only: Tensor | None = None,
    ) -> Tensor:
        """The logits that follow each token of `previous`, or `only` those that a mask picks.

        Once a `cache` holds the source and the earlier tokens, `previous` is the newest one.
        """
        memory = None if cache and cache.position else self._encoded(source, source_mask)
        x = self.dropout(self.target_embedding(previous) * self.scale)
        for block in self.decoder:
            x = block(x, memory=memory, memory_mask=source_mask, cache=cache)
        if cache:
            cache.position += previous.shape[1]
        x = self.decoder_norm(x)
        return F.linear(x if only is None else x[only], self.target_embedding.weight)

    def _encoded(self, source: Tensor, mask: Tensor) -> Tensor:
        x = self.dropout(self.source_embedding(source) * self.scale)
        for block in self.encoder:
            x = block(x, mask)
        return self.encoder_norm(x)
