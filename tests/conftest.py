import gc
import os
import signal
from collections import Counter

import pytest
import torch
import transformers
from hypothesis import settings
from torch._inductor import config as inductor

from tests.command import run_in_process, write_rows
from tests.reference import saved_model, uneven_batch

LEFT_OUT = ("slow", "exhaustive", "gpu")  # of a plain run on a CPU

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# The compiler's probing for vector units takes up to a minute, here and in each child process.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
inductor.cpp.vec_isa_ok = False
gc.set_threshold(100_000)  # the default searches for garbage so often that it slows every test
transformers.logging.disable_progress_bar()
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the runs that tests hang up on would ignore it


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if (marker := item.get_closest_marker("mostly_slow")) and not any(map(item.get_closest_marker, LEFT_OUT)):
            if seen[item.function] % marker.args[0]:
                item.add_marker("slow")
            seen[item.function] += 1


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects live as long as the process, so searching them for garbage only takes time


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def steady_disk(monkeypatch):
    """Whether a plan takes the local disk must not depend on how busy that disk is."""
    monkeypatch.setattr("megatrain.hardware.disks._measure", lambda _: 2e9)


@pytest.fixture
def without_ladder(monkeypatch):
    """The advice below the table takes many more searches than the table itself. tests/planning checks it."""
    monkeypatch.setattr("megatrain.bench.forecasts.table._ladder", lambda *_: "")


@pytest.fixture
def without_remedies(monkeypatch):
    """A refusal's remedies take many more searches than the refusal itself."""
    monkeypatch.setattr("megatrain.planning.planner.Planner._remedies", lambda *_: ([], []))


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A model with dropout, and ten rows that make epochs of three steps."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("megatrain.training.job.choose_device", lambda: torch.device("cpu"))
    monkeypatch.setattr("megatrain.engine.choose_device", lambda _: torch.device("cpu"))
    saved_model(tmp_path / "model", "gpt2", resid_pdrop=0.2)
    write_rows(tmp_path / "rows.jsonl", [{"input_ids": row.tolist()} for row in uneven_batch(0, rows=10).input_ids])
    common = ("model.path=model", "data.path=rows.jsonl", "train.batch_size=4", "train.steps=7", "optim.lr=1e-3")
    common += ("optim.schedule=cosine", "optim.warmup_steps=2", "checkpoint.dir=saves")
    return lambda *overrides: run_in_process(*common, *overrides)
