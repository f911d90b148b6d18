"""A run finds by itself that its rows share prefixes, and keeps the rows of a conversation in one step."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.data.sources import Epochs, RandomTokens
from megatrain.training import batches, job
from tests.command import command_in_process, read_records, run_in_process, write_rows
from tests.data.test_chat import FORGETFUL, reply, template, user


class Numbered(SimpleNamespace):
    """Rows that are only their numbers."""

    def __len__(self):
        return len(self.examples)

    def lengths(self):
        return np.ones(len(self), dtype=int)

    def take(self, indices):
        return list(indices)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=30), st.integers(1, 9), st.booleans())
def test_every_epoch_has_each_row_once_and_divides_no_conversation_that_fits(sizes, batch_size, shuffle):
    examples = np.repeat(np.arange(len(sizes)) * 2, sizes)
    epochs = Epochs(Numbered(examples=examples), batch_size, shuffle, seed=0)
    for epoch in range(3):
        steps = [epochs.batch(epoch * epochs.steps_per_epoch + step) for step in range(epochs.steps_per_epoch)]
        assert sorted(np.concatenate(steps)) == list(range(len(examples)))
        assert all(0 < len(step) <= batch_size for step in steps)
        for number, size in enumerate(sizes):
            assert sum(2 * number in examples[step] for step in steps) == 1 or size > batch_size


def test_agent_rows_open_alike_and_go_on_as_chat_rows():
    agent, chat = (RandomTokens(99, 4, length, 0, kind).batch(1) for length, kind in ((4024, "agent"), (1024, "chat")))
    assert len({tuple(row[:3000]) for row in agent.input_ids}) == 1
    assert all(np.array_equal(ours[3000:], theirs) for ours, theirs in zip(agent.labels, chat.labels, strict=True))
    assert agent.targets == chat.targets
    with pytest.raises(InputError, match="at least 3,032"):
        RandomTokens(99, 4, 1024, 0, "agent")


@pytest.mark.slow
def test_a_run_shares_by_itself_with_the_same_losses_and_says_how_much(tmp_path):
    rows = [{"question": "The same long instructions. " * 4 + str(number), "answer": "Yes."} for number in range(8)]
    keys = (f"data.path={write_rows(tmp_path / 'rows.jsonl', rows)}", "train.steps=2", "save=false")
    printed = command_in_process(tmp_path, "-m", *keys, "data.share_prefixes=null,false")
    shared, whole = read_records(tmp_path)
    assert shared["losses"] == pytest.approx(whole["losses"], rel=1e-5)
    assert whole["computed_tokens"] == whole["step_tokens"] == shared["step_tokens"]
    assert shared["computed_tokens"] == [112 + 8 * 7] * 2
    assert shared["step_flops"][0] < whole["step_flops"][0] / 4
    assert printed.count("(18% computed)") == 4  # two steps, the summary and the table


@pytest.mark.slow
def test_a_checkpoint_that_shuffled_rows_apart_goes_on_so(tmp_path, monkeypatch):
    turns = [user("a"), reply("<think>b</think>c"), user("d"), reply("<think>e</think>f")]
    rows = [{"messages": [user(str(number) * number), *turns[1:]]} for number in range(1, 7)]
    (tmp_path / "template.jinja").write_text(template(FORGETFUL))
    keys = (f"data.path={write_rows(tmp_path / 'rows.jsonl', rows)}", f"data.template={tmp_path / 'template.jinja'}")
    keys += ("train.batch_size=4", "train.steps=3", "save=false")
    with monkeypatch.context() as earlier:
        earlier.setattr(batches, "keeps_together", lambda _: False)
        earlier.setattr(job, "KEEPS_TOGETHER", "unknown")
        unbroken = run_in_process(*keys)
        run_in_process(*keys, "train.steps=1", f"checkpoint.dir={tmp_path / 'saves'}")
    assert run_in_process(*keys).step_tokens != unbroken.step_tokens
    run_in_process(*keys, "train.steps=2", f"checkpoint.dir={tmp_path / 'saves'}")
    assert run_in_process(*keys, f"checkpoint.dir={tmp_path / 'saves'}").losses == unbroken.losses[2:]
