"""A slot is never reused before its last reader's event."""

import pytest
import torch

from megatrain.runtime.slots import Slot, SlotMisuse
from megatrain.runtime.streams import Streams


class Noting:
    """Streams that only note what each job would wait for."""

    def __init__(self):
        self.waits = []

    def upload(self, target, source, *after, name):
        self.waits.append(("upload", *filter(None, after)))
        return "uploaded"

    def compute_after(self, event):
        self.waits += [("compute", event)] * bool(event)


def test_every_write_waits_for_the_last_reader_and_every_read_for_the_upload():
    slot = Slot(torch.empty(4), streams := Noting())
    slot.take()
    slot.release("computed")
    slot.take()
    slot.upload(torch.ones(2), name="")
    slot.for_compute(2)
    slot.release("downloaded")
    slot.take()
    slot.for_compute(2)
    assert streams.waits == [("upload", "computed"), ("compute", "uploaded"), ("compute", "downloaded")]


def test_a_slot_cannot_be_taken_twice_or_used_without_being_taken():
    slot = Slot(torch.empty(4), Noting())
    for use in (lambda: slot.for_compute(2), lambda: slot.upload(torch.ones(2), name=""), lambda: slot.release(None)):
        with pytest.raises(SlotMisuse):
            use()
    slot.take()
    with pytest.raises(SlotMisuse):
        slot.take()


@pytest.mark.gpu
def test_on_a_gpu_a_slot_is_released_only_with_an_event():
    slot = Slot(torch.empty(4, device="cuda"), Streams(torch.device("cuda")))
    slot.take()
    with pytest.raises(SlotMisuse):
        slot.release(None)
