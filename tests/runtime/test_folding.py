from collections import Counter

import pytest
import torch

from megatrain import InputError
from megatrain.kernels.optimizers import adamw_cpu
from megatrain.runtime.streams import Streams
from tests.command import QUICK, command_in_process, composed, read_records, run_in_process
from tests.reference import cpu_engine, small_config, uneven_batch


def work_of_two_steps(monkeypatch, **settings):
    """Elements copied and updated, the sets of state, and whether any weight has changed."""
    work, copy, in_rows, updated = [], Streams._copy, adamw_cpu._in_rows, []

    def counted(kernel, rows, arrays, *others):
        updated.append(arrays[0].size // rows.size * rows.sum())
        in_rows(kernel, rows, arrays, *others)

    with monkeypatch.context() as patch:
        patch.setattr(Streams, "_copy", lambda *given: work.append(("copy", given[2].numel())) or copy(*given))
        patch.setattr(adamw_cpu, "_in_rows", counted)
        with cpu_engine(small_config(num_hidden_layers=7), placement="host", lr=0.1, **settings) as engine:
            before = dict(engine.named_weights())
            assert not any(engine.step(uneven_batch(step)).skipped for step in range(2))
            moved = any(not torch.equal(weights, before[name]) for name, weights in engine.named_weights())
            return (Counter(work), sum(updated)), len(set(engine._states.values())), moved


@pytest.mark.parametrize("choices", [{}, {"weights": "bf16", "dtype": "bf16"}])
def test_a_folded_step_does_all_the_work_on_fewer_sets_and_changes_no_weight(monkeypatch, choices):
    work, sets, moved = work_of_two_steps(monkeypatch, **choices)
    assert (sets, moved) == (9, True)
    assert work_of_two_steps(monkeypatch, fold=2, **choices) == (work, 4, False)


@pytest.mark.slow
def test_a_folded_run_says_so_and_other_systems_are_recorded_as_unsupported(tmp_path):
    assert "folded" in command_in_process(tmp_path, "-m", *QUICK, "model.fold=2", "system=megatrain,zero3")
    ours, theirs = read_records(tmp_path)
    assert (ours["kind"], ours["status"], ours["config"]["system"]["placement"]) == ("folded", "ok", "host")
    assert ours["parameters"] == run_in_process(*QUICK).parameters
    assert theirs["status"] == "unsupported"


def test_folding_is_refused_with_state_on_the_gpu_or_anything_to_save():
    assert run_in_process(*QUICK, "model.fold=2", "system.placement=auto").status == "unsupported"
    with pytest.raises(InputError, match="host"):
        cpu_engine(small_config(), fold=2)
    for key in ("export_dir", "checkpoint.dir"):
        with pytest.raises(InputError, match="learns nothing"):
            composed("model.fold=2", f"{key}=out")
