"""Estimates the work of a vision tower from a model's configuration."""

from typing import Any

# The patches of a typical image, for a tower that takes images of any size. They are 512 by 512
# pixels in patches of 16.
_TYPICAL_PATCHES = 1024


def products_per_token(config: Any) -> float:
    """Count the tower's multiplications for each token that an image has in the text, or 0."""
    if (tower := getattr(config, "vision_config", None)) is None:
        return 0

    def size(*names: str, default: float = 0) -> float:
        values = (getattr(each, name, None) for name in names for each in (tower, config))
        return next((v for v in values if isinstance(v, int | float) and v > 0), default)

    hidden, layers = size("embed_dim", "hidden_size"), size("depth", "num_hidden_layers")
    inner = size("intermediate_size", default=hidden * size("mlp_ratio", default=4))
    patches = (size("image_size") // size("patch_size", default=1)) ** 2
    merged = size("spatial_merge_size", "pooling_kernel_size", "scale_factor", default=1) ** 2
    if patches and (tokens := size("mm_tokens_per_image", "image_seq_length")):
        merged = max(patches / tokens, 1)
    elif merged > 1:  # Its image_size, if it has one, is only a limit.
        patches = min(patches or _TYPICAL_PATCHES, _TYPICAL_PATCHES)
    return merged * layers * hidden * (4 * hidden + 2 * inner + 2 * (patches or _TYPICAL_PATCHES))
