"""Sliding-window attention whose cost grows with the length, not with its square.

transformers gives SDPA a (length, length) mask for a sliding layer, so that every pair of tokens is
scored. Here the queries are cut into tiles, and each tile meets only the keys near it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "tiled_sdpa"
_ALIGNMENT = 16  # SDPA copies a mask whose rows are not a multiple of this.


def allow_tiles(config: Any) -> None:
    """Let a decoder take the argument `tiled_mask`. Without one it runs as it did."""
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    config._attn_implementation = _NAME


def tiled_mask(ahead: Tensor, most_ahead: int, width: int, dtype: torch.dtype) -> Tensor:
    """(batch * tiles, 1, width, keys of a tile), to be added to the scores.

    ahead: (batch, length), how many later tokens each token sees, up to `most_ahead`
    width: how many tokens each sees otherwise, itself included
    """
    ahead = pad(ahead, (0, -ahead.shape[1] % width)).unflatten(1, (-1, width))[..., None]
    reach = width + most_ahead + -(2 * width + most_ahead) % _ALIGNMENT
    keys = torch.arange(-width, reach, device=ahead.device)
    offsets = keys - torch.arange(width, device=ahead.device)[:, None]
    seen = (-width < offsets) & (offsets <= ahead)
    seen[:, 0, :, :width] = False  # Nothing comes before the first tile.
    mask = torch.full_like(seen, -torch.inf, dtype=dtype).masked_fill_(seen, 0)
    return mask.flatten(0, 1)[:, None]


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tiled_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From (batch, heads, length, head size) to (batch, length, heads, head size)."""
    if tiled_mask is None or options["sliding_window"] is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    batch, _, length, _ = query.shape
    width, keys = tiled_mask.shape[2:]

    def tiles(states: Tensor, before: int, size: int) -> Tensor:
        after = -length % width + size - before - width
        overlapping = pad(states, (0, 0, before, after)).unfold(2, size, width)
        return overlapping.permute(0, 2, 1, 4, 3).flatten(0, 1)

    query, key, value = tiles(query, 0, width), tiles(key, width, keys), tiles(value, width, keys)
    output, _ = sdpa_attention_forward(module, query, key, value, tiled_mask, **options)
    return output.unflatten(0, (batch, -1)).flatten(1, 2)[:, :length], None
