import gc
import os

import pytest
import torch
import transformers
from hypothesis import settings

from megatrain.report import plots, report

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

transformers.logging.disable_progress_bar()


@pytest.fixture(autouse=True, scope="session")
def make_the_papers_own_tables_once():
    """Most of a small report's time goes to tables and plots that hold none of its runs."""
    make, made = report.paper_tables, {}

    def remembering(shape, runs):
        if not shape.select(runs).empty:
            return make(shape, runs)
        key = (shape.experiment, plots._svg)  # a test may replace the last step of drawing
        if key not in made:
            made[key] = list(make(shape, runs))
        return made[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "paper_tables", remembering)
        yield


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects live as long as the process, so searching them for garbage only takes time


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
