"""Real processes in a process group, against plain PyTorch."""

import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError, Settings
from megatrain.hardware.ranks import Ranks
from tests.command import ROOT
from tests.reference import cpu_engine, small_config


@pytest.mark.parametrize(
    ("device", "counts"),
    [
        pytest.param("cpu", [2], marks=pytest.mark.exhaustive),
        pytest.param("cpu", [3, 1], marks=pytest.mark.slow),
        pytest.param("cuda", [2, 1], marks=pytest.mark.gpu),  # two share the card through gloo, and one has NCCL
    ],
)
def test_ranks_train_like_pytorch(tmp_path, device, counts):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    for count in counts:
        command = [sys.executable, "-Wignore", "-m", "tests.hardware.parallel.cases", tmp_path]
        ranks = [
            subprocess.Popen([*command, str(rank), str(count), device], cwd=ROOT, env=environment)
            for rank in range(count)
        ]
        assert [rank.wait() for rank in ranks] == [0] * count
    assert max(tmp_path.glob("saves/step-*")).name == f"step-{2 * len(counts):08d}"


@given(st.lists(st.integers(2, 512), min_size=1, max_size=60), st.integers(1, 9))
def test_each_row_goes_to_one_rank_and_fits_its_plan(lengths, count):
    ranks, dealt = Ranks(), []
    settings = Settings(batch_size=len(lengths), seq_len=512, batch_tokens=sum(lengths), pack=True, ranks=count)
    for index in range(count):
        ranks.count, ranks.index = count, index
        dealt += (own := ranks.own_rows(lengths))
        assert sum(lengths[row] for row in own) <= settings.full_rows * 512
    assert sorted(dealt) == list(range(len(lengths)))


def test_ranks_need_a_process_group():
    with pytest.raises(InputError, match="process group of that size"):
        cpu_engine(small_config(), ranks=2)
