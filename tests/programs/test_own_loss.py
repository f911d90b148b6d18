"""`loss=`: a function of the log-probabilities that may join rows."""

from collections import Counter

import pytest
import torch
from torch.nn.functional import cross_entropy, logsigmoid

from megatrain import Batch, InputError
from megatrain.programs.passes import Passes
from tests.programs.test_exactness import POLICIES, force_policy
from tests.programs.test_fitting import limit_memory
from tests.reference import assert_same_gradients, cpu_engine, saved_model, small_config, uneven_batch, whole_state

GROUPS = [7, 2, 7, 5, 2, 7]
CHOICES = {
    **POLICIES,
    "packed": {"pack": True, "micro_batch_size": 2},
    "sliced": {"slice_tokens": 5},
    "one row at a time": {"accumulation_size": 1},
    "one row depth-first": {"uncheckpointed_layers": 3, "depth_first_size": 1},
    "offloaded": {"offloaded_layers": 3, "uncheckpointed_layers": 0, "micro_batch_size": 1},
}


def joined(rows, log_probabilities):
    """Each row of a group competes with the others, so a group that came in parts would give another loss."""
    loss = 0
    for group in {GROUPS[row] for row in rows}:
        sums = torch.stack(
            [each.sum() for row, each in zip(rows, log_probabilities, strict=True) if GROUPS[row] == group]
        )
        loss += -logsigmoid(0.1 * sums[0] - 0.1 * sums.mean()) + 0.01 * sums.logsumexp(0)
    return loss


def grouped(seed=0):
    batch = uneven_batch(seed)
    batch.labels[4][:] = -100  # a row without a target still belongs to its group
    return Batch(batch.input_ids, batch.labels, groups=GROUPS)


def plain_log_probabilities(model, batch):
    rows = []
    for input_ids, labels in zip(batch.input_ids, map(torch.tensor, batch.labels), strict=True):
        losses = cross_entropy(model(torch.tensor(input_ids)[None]).logits[0, :-1], labels[1:], reduction="none")
        rows.append(-losses[labels[1:] != -100])
    return rows


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    model = saved_model(folder := tmp_path_factory.mktemp("model"))
    rows = plain_log_probabilities(model, grouped())
    (loss := joined(range(6), rows)).backward()
    return folder, loss.item(), rows, {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("placement", ["host", "auto"])
@pytest.mark.parametrize("choice", CHOICES)
def test_gradients_equal_autograds_with_one_forward_pass(plain, monkeypatch, choice, placement):
    folder, loss, rows, gradients = plain
    embed, embedded = Passes.embed, Counter()
    monkeypatch.setattr(
        Passes, "embed", lambda self, micro, unit: embedded.update(micro.rows) or embed(self, micro, unit)
    )
    force_policy(monkeypatch, loss_slice=5)
    with cpu_engine(folder, placement=placement, **CHOICES[choice]) as engine:
        result = engine.backward(grouped(), loss=joined)
        assert_same_gradients(dict(engine.named_gradients()), gradients)
    assert result.loss == pytest.approx(loss, rel=1e-5)
    torch.testing.assert_close(result.log_probabilities, rows)
    assert set(embedded.values()) == {1}


def test_a_step_that_retreats_counts_its_loss_once(plain, monkeypatch):
    limit_memory(monkeypatch, 1)
    with cpu_engine(plain[0]) as engine:
        assert engine.step(grouped(), loss=joined).loss == pytest.approx(plain[1], rel=1e-5)
        assert engine.describe()["retreats"]


def test_with_dropout_a_router_loss_and_the_update_in_backward_the_mean_equals_the_default():
    batch, states = Batch([range(row, row + 14) for row in range(6)]), []
    for loss in (None, lambda _, rows: -torch.cat(rows).sum() / batch.targets):
        config = small_config("mixtral", attention_dropout=0.3)
        with cpu_engine(config, clip=0, update_in_backward=True, micro_batch_size=2, lr=0) as engine:
            states.append((engine.step(batch, loss=loss).loss, whole_state(engine)))
    torch.testing.assert_close(*states, rtol=1e-5, atol=1e-9)


def test_a_wrong_loss_is_refused_and_the_engine_goes_on():
    with cpu_engine(small_config()) as engine:
        with pytest.raises(InputError, match="one number"):
            engine.step(grouped(), loss=lambda _, rows: torch.cat(rows))
        with pytest.raises(InputError, match="either weights or loss"):
            engine.step(Batch([[1, 2]], weights=[[1]]), loss=joined)
        with pytest.raises(InputError, match="2 numbers"):
            Batch([[1, 2]], groups=[0, 0])
        assert engine.step(grouped(), loss=lambda *_: 0).grad_norm == 0
