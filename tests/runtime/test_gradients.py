"""The fp32 sum of a unit's gradient."""

import pytest
import torch

from megatrain.runtime.gradients import Product
from tests.kernels.optimizers.test_adamw import DEVICES
from tests.reference import assert_same_loss_and_gradients, cpu_engine, saved_model, uneven_batch


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_is_added_to_the_sum_in_fp32(dtype, device):
    """Small whole numbers multiply exactly in bf16, and the sum has digits that bf16 lacks."""
    random = torch.Generator().manual_seed(0)
    left, right = (torch.randint(-3, 4, (24, width), generator=random).float() for width in (40, 16))
    total = torch.full((40, 16), 1000.25, device=device)
    Product(left.to(device, dtype).T, right.to(device, dtype)).add_to(total)
    assert torch.equal(total.cpu(), 1000.25 + left.T @ right)


@pytest.mark.parametrize(("family", "direct"), [("llama", True), ("gemma2", True), ("bloom", False)])
def test_only_a_listed_familys_head_is_multiplied_into_the_sum(tmp_path, monkeypatch, family, direct):
    products, add_to = [], Product.add_to
    monkeypatch.setattr(Product, "add_to", lambda *given: products.append(add_to(*given)))
    model = saved_model(tmp_path, family)
    with cpu_engine(tmp_path) as engine:
        assert_same_loss_and_gradients(engine, model, uneven_batch(0))
    assert bool(products) == direct
