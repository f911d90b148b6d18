import os

import pytest
import torch
import transformers
from hypothesis import settings

from megatrain.report import plots

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

transformers.logging.disable_progress_bar()


@pytest.fixture(autouse=True, scope="session")
def draw_the_papers_own_plots_once():
    """Most of a small report's time goes to plots that hold none of its runs."""
    draw, drawn = plots.experiment_plot, {}

    def remembering(runs, shape):
        if runs["ours"].any():
            return draw(runs, shape)
        key = (shape.experiment, plots._svg)  # a test may replace the last step of drawing
        if key not in drawn:
            drawn[key] = draw(runs, shape)
        return drawn[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plots, "experiment_plot", remembering)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
