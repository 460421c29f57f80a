"""The text tower of a CLIP or a SigLIP, as a module that the engines take for an image model."""

from typing import Any

import torch
from torch import nn


class TextTower(nn.Module):
    """uint8 (batch, 1, tokens, 3), with three bytes for each token's number, to rows (batch, dim)."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.text = model.text_model
        self.projection = getattr(model, "text_projection", None)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        low, middle, high = tokens[:, 0].long().unbind(2)
        numbers = low + 256 * middle + 65536 * high
        if self.projection is not None:  # CLIP reads its end mark, which never sees the padding
            return self.projection(self.text(input_ids=numbers).pooler_output)
        # SigLIP reads its last position. With that one first, the last block is spared all the others.
        states = self.text.encoder(inputs_embeds=self.text.embeddings(input_ids=numbers).flip(1))
        return self.text.head(self.text.final_layer_norm(states.last_hidden_state)[:, 0])
