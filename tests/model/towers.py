"""Tiny models that see images, batches for them, and plain transformers' loss a row at a time."""

import numpy as np
import torch
from transformers import AutoModelForImageTextToText

from megatrain import Batch, Image
from megatrain.model import hybrid
from megatrain.model.towers import SIGHTS
from tests.model.small import small
from tests.reference import VOCABULARY

IMAGE, OPENING, VIDEO = VOCABULARY - 1, VOCABULARY - 2, VOCABULARY - 3
WIDTH = 40

_BLOCKS = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2}
_TILES = {**_BLOCKS, "image_size": 8, "patch_size": 2}  # 16 patches, which make 4 tokens
_GRIDS = {"hidden_size": 24, "intermediate_size": 40, "depth": 3, "num_heads": 2, "patch_size": 2, "embed_dim": 24}
_GRIDS |= {"window_size": 8, "fullatt_block_indexes": [1], "num_position_embeddings": 16}


def seeing_config(family):
    config = small(family, **({"sliding_window": 6} if family == "gemma3" else {}))
    vision = config.vision_config
    changes = _GRIDS if SIGHTS[family].grid_positions else _TILES
    for name, value in changes.items():
        if name in vars(vision):
            setattr(vision, name, value)
    if family == "qwen2_vl":  # whose tower's `hidden_size` is its output's
        vision.hidden_size = 32
    if family.startswith("qwen3_vl"):
        vision.deepstack_visual_indexes = [0, 2]
    if family.startswith("qwen3_5"):
        config.text_config.rope_parameters |= {"partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
    if family == "gemma3":
        config.mm_tokens_per_image, vision.vision_use_head = 4, False
    if SIGHTS[family].grid_positions:
        config.vision_start_token_id, config.video_token_id = OPENING, VIDEO
    config.image_token_id = IMAGE
    return config


def saved_seeing_model(folder, family):
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(seeing_config(family), attn_implementation="eager").train()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model


def picture(family, number):
    """Its tokens, and what an image processor gives. Sizes and counts of tiles differ with the number."""
    sight, random = SIGHTS[family], torch.Generator().manual_seed(number)
    if sight.grid_positions:
        rows, columns = [(2, 4), (6, 2), (4, 6)][number % 3]
        pixels = torch.randn(rows * columns, 24, generator=random)
        inputs = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, rows, columns]])}
        return [OPENING, *[IMAGE] * (rows * columns // 4), 5], inputs
    pixels = torch.randn(tiles := 1 + number % 2, 3, 8, 8, generator=random)
    inputs = {"pixel_values": pixels}
    if sight.tile_axis:
        inputs = {"pixel_values": pixels[None], "pixel_attention_mask": torch.ones(1, tiles, 8, 8, dtype=torch.long)}
    return [*[OPENING, *[IMAGE] * 4] * tiles, 5], inputs


def batch_of(family, rows):
    """A row lists its parts: a list is text, and a number is that picture."""
    input_ids, images = [], []
    for parts in rows:
        input_ids.append(row := [])
        images.append([])
        for part in parts:
            tokens, inputs = (part, None) if isinstance(part, list) else picture(family, part)
            if inputs:
                images[-1].append(Image(len(row), len(row) + len(tokens), bytes([part]), inputs.copy))
            row += tokens
    return Batch(input_ids, [np.where(np.array(row) < VIDEO, row, -100) for row in input_ids], images=images)


def mixed_batch(family, seed=0):
    """Rows with one image, two and none. Some begin alike, up to an equal picture or up to another of equal size."""
    random = np.random.default_rng(seed)
    opening, *texts = (random.integers(3, VIDEO, size=length).tolist() for length in (3, 7, 4, 3, 9, 5, 2, 6))
    rows = [[opening, 0, texts[0]], [opening, 0, texts[1], 1, texts[2]], [texts[3]], [opening, 6, texts[4]]]
    return batch_of(family, [*rows, [2 + seed, texts[5], 0, texts[6]], [opening, texts[0]]])


def plain_inputs(family, input_ids, images):
    row, sight = torch.tensor(input_ids)[None], SIGHTS[family]
    inputs, loaded = {"input_ids": row, "attention_mask": torch.ones_like(row)}, [image.load() for image in images]
    if loaded:
        inputs |= {name: torch.cat([each[name] for each in loaded], sight.tile_axis or 0) for name in loaded[0]}
        kinds = "mm_token_type_ids" if sight.grid_positions else "token_type_ids" if sight.two_way else None
        inputs |= {kinds: (row == IMAGE).long()} if kinds else {}
    return inputs


def plain_seeing_loss(model, batch):
    total = 0
    for input_ids, labels, images in zip(
        batch.input_ids, batch.labels, batch.images or [[]] * len(batch.labels), strict=True
    ):
        inputs = plain_inputs(model.config.model_type, input_ids, images)
        with hybrid._in_plain_pytorch(lambda: True):
            logits = model(**inputs, use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits.float(), torch.tensor(labels[1:]), reduction="sum")
    return total / batch.targets
