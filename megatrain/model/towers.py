"""The families of models that train on images, and how each one's images become tokens."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from megatrain.errors import Unsupported


@dataclass(frozen=True)
class Sight:
    """A family is listed only if the tests show that it gives plain transformers' result."""

    tile_axis: int | None = None  # of `pixel_values`, if an image is cut into tiles that the tower takes one by one
    grid_positions: bool = False  # an image token's rotary position is its place in the image's grid
    two_way: bool = False  # an image's tokens also attend to its later ones


_SIGHTS = {
    Sight(tile_axis=1): "idefics3 smolvlm",
    Sight(grid_positions=True): "qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe",
    Sight(tile_axis=0, two_way=True): "gemma3",
}
SIGHTS = {name: sight for sight, names in _SIGHTS.items() for name in names.split()}


def check_sees_images(config: PreTrainedConfig) -> None:
    if config.model_type in SIGHTS:
        return
    if getattr(config, "vision_config", None) is None:
        raise Unsupported(f"The rows have images, but the model type {config.model_type!r} has no vision tower.")
    raise Unsupported(
        f"The model type {config.model_type!r} trains only on text, since the way that its images enter its layers "
        f"is not tested. These types train on images: {', '.join(SIGHTS)}."
    )
