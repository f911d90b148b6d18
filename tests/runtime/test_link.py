"""The order of copies, on a simulated clock. The times are those of 120B's layers on an H200."""

from collections import defaultdict
from contextlib import contextmanager

import pytest

from megatrain import Engine, Plan, Settings
from megatrain.hardware.lanes import COMPUTE, UPLOAD
from megatrain.planning.plan import Policy
from megatrain.runtime.streams import Streams
from tests.reference import ROWS, WIDTH, small_config, uneven_batch

LAYERS = 12
SECONDS = {"forward_offloading_input": 0.023, "backward": 0.075, "weights": 0.135, "input": 0.005}
IN_BACKWARD = {"optimizer": "adafactor", "weights": "bf16", "dtype": "bf16", "update_in_backward": True, "clip": 0}


class Simulated(Streams):
    """A stream runs its work in order, and each direction of the link carries one copy at a time. Events are times."""

    def __init__(self, device):
        super().__init__(device)
        self._uploads, self._urgent_uploads, self._downloads = "uploads", "urgent uploads", "downloads"
        self.clocks, self.busy, self.waits, self.uploaded = defaultdict(float), defaultdict(list), [], []
        self.timeline.working = self._working

    @contextmanager
    def _working(self, lane, name):
        yield
        self.last_pass = name.partition(":")[0]
        self.clocks[COMPUTE] += SECONDS.get(self.last_pass, 0)

    def computed(self):
        return self.clocks[COMPUTE]

    def compute_after(self, event):
        if event and event > self.clocks[COMPUTE]:
            self.waits.append((self.last_pass, event - self.clocks[COMPUTE]))
            self.clocks[COMPUTE] = event

    def _copy(self, stream, target, source, after, label):
        target.copy_(source)
        is_input = label[1].startswith("input")
        share = 1 if is_input else source.numel() / self.layer_size
        start = max(self.clocks[stream], self.computed(), *after)
        seconds = share * SECONDS["input" if is_input else "weights"]
        for begun, ended in sorted(self.busy[label[0]]):
            start = ended if begun < start + seconds and start < ended else start
        self.busy[label[0]].append((start, start + seconds))
        is_new = label[0] == UPLOAD and not is_input and label[1] not in self.uploaded[-1:]
        self.uploaded += [label[1]] if is_new else []
        self.clocks[stream] = start + seconds
        return start + seconds

    def drain(self):
        self.last_pass = "the end"
        self.compute_after(max(self.clocks.values(), default=0))


@pytest.fixture
def engine(monkeypatch):
    """Every other layer is resident, and all inputs are offloaded."""
    monkeypatch.setattr("megatrain.runtime.runtime.Streams", Simulated)
    plan = Plan(Policy(2 + LAYERS // 2, ROWS, ROWS, 1, 0, 64, offloaded_layers=LAYERS), False, 0, 0)
    settings = Settings(batch_size=ROWS, seq_len=WIDTH, device="cpu", pack=True, share_prefixes=False, **IN_BACKWARD)
    with Engine(small_config(num_hidden_layers=LAYERS), settings, plan=plan) as engine:
        engine._runtime.streams.last_pass, engine._runtime.streams.layer_size = None, engine._decoder.layers[0].size
        yield engine


def test_backward_hardly_waits_for_weights_or_inputs(engine):
    """It would if an upload began only after its slot's whole download, or an input queued behind such an upload."""
    engine.step(uneven_batch(0))
    in_backward = [seconds for after, seconds in engine._runtime.streams.waits if after == "backward"]
    assert sum(in_backward) < 0.05 * LAYERS * SECONDS["backward"]


def test_weights_that_were_updated_in_their_slots_are_not_uploaded_again(engine, tmp_path):
    uploaded, losses = engine._runtime.streams.uploaded, []
    engine.step(uneven_batch(0))
    engine.save(tmp_path)
    first = list(uploaded)
    for expected in (first[2:], first):  # a checkpoint changes the weights behind the slots' back
        uploaded.clear()
        losses.append(engine.step(uneven_batch(1)).loss)
        assert uploaded == expected
        engine.resume(tmp_path)
    assert losses[0] == losses[1]
