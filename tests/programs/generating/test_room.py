"""How generating divides a GPU between weights and keys. It works from sizes, so it needs no GPU."""

import numpy as np
import pytest
import torch

from megatrain.programs.generating.request import Request
from megatrain.programs.generating.room import Sizing
from tests.planning.test_search import decoder


@pytest.mark.parametrize(
    ("spare_gb", "is_held", "rows"), [(30, True, {64}), (2.6, True, range(4, 16)), (1, False, {64})]
)
def test_weights_stream_only_if_hardly_a_row_fits_beside_them(spare_gb, is_held, rows):
    model, no_tokens = decoder("8b"), np.zeros(0, dtype=int)
    request = Request([np.ones(200, dtype=int)] * 8, np.full(8, 1024), 1, 1, 8, no_tokens, 0)
    sizing, weights = (
        Sizing(request, model.size(), 2, torch.device("cuda")),
        {unit: 2 * unit.size for unit in model.units},
    )
    free_bytes = sum(weights.values()) + 1e9 * spare_gb

    def needs(rows):
        return sizing.paged(rows, [(8, 128)] * 36)

    room = sizing.divide(free_bytes, weights, needs)
    assert (len(room.held) == len(weights)) == is_held and room.rows in rows
    assert needs(room.rows).bytes + sum(map(weights.get, room.held)) <= free_bytes


def test_replies_that_may_stop_leave_room_for_several_times_the_rows():
    model = decoder("8b")

    def room(stop_tokens):
        request = Request([np.ones(200, dtype=int)] * 32, np.full(32, 2048), 1, 1, 8, np.array(stop_tokens), 0)
        sizing = Sizing(request, model.size(), 2, torch.device("cuda"))
        return sizing.divide(5e9, {}, lambda rows: sizing.paged(rows, [(8, 128)] * 36))

    full, stopping = room([]), room([2])
    assert not full.further_rows and stopping.rows >= 0.9 * full.rows and stopping.further_rows > 4 * full.rows
