"""The schedule of rows and pages, with a cache that holds numbers in place of keys."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain.programs.generating.pages import SPARE_PAGES, STEP, Schedule, pages_needed
from megatrain.programs.generating.request import Replies, Request

PAGE, STOP = 2, 1


def follow(prompt_lengths, limit, lengths, most_rows, further_pages):
    """Each row's reply ends at its length. Checks what every step would read, and returns the rows of each."""
    samples, lengths = len(lengths) // len(prompt_lengths), np.array(lengths)
    prompts = [-100 * number - np.arange(1, 1 + length) for number, length in enumerate(prompt_lengths)]
    request = Request(prompts, np.full(len(prompts), limit), 1, 1, samples, np.array([STOP]), 0)
    pages = SPARE_PAGES + sum(pages_needed(request, PAGE)).max() + further_pages
    replies, cache, steps = Replies(request), np.zeros((pages, PAGE), dtype=int), []
    schedule = Schedule(replies, range(len(prompts)), most_rows, pages, PAGE)

    def draw(rows):
        places = replies.lengths[rows]
        tokens = np.where(places + 1 == lengths[rows], STOP, 100 * (rows + 1) + places)
        replies.extend(rows, torch.tensor(np.stack([tokens, 0 * rows])))

    while schedule:
        for prompt in schedule.admit():
            cache[*schedule.places_of(prompt)] = prompts[prompt]
            rows = replies.rows_of([prompt])
            draw(rows[replies.lengths[rows] == 0])
        schedule.retire()
        if not len(schedule.running):
            continue
        schedule.grow()
        step = schedule.step()
        cache[*step[STEP.places]] = step[STEP.tokens][0]
        for row, (own, total), table in zip(schedule.running, step[STEP.lengths].T, step[STEP.table].T, strict=True):
            read = cache[table].ravel()
            assert read[:own].tolist() == prompts[row // samples].tolist()
            assert read[own + -own % PAGE :][: total - own].tolist() == replies.reply(row).tokens[: total - own]
        assert len(schedule.running) <= schedule.most_rows_soon <= most_rows and step[STEP.places][0].all()
        steps.append(schedule.running.tolist())
        draw(schedule.running[schedule.advance()])
        schedule.retire()
    assert replies.lengths.tolist() == np.minimum(lengths, limit).tolist()
    assert sorted(schedule._free) == list(range(SPARE_PAGES, pages))
    return steps


def repeated_steps(steps, lengths):
    return sum(map(len, steps)) - sum(length - 1 for length in lengths)


@given(st.data(), st.lists(st.integers(1, 7), min_size=1, max_size=8), st.integers(1, 3), st.integers(0, 12))
def test_every_row_reads_its_own_tokens_and_ends_in_any_cache(data, prompt_lengths, samples, further_pages):
    rows = len(prompt_lengths) * samples
    lengths = data.draw(st.lists(st.sampled_from([1, 1, 2, 3, 9, 16, 99]), min_size=rows, max_size=rows))
    follow(
        prompt_lengths, data.draw(st.sampled_from([1, 2, 16, 20])), lengths, data.draw(st.integers(1, 9)), further_pages
    )


def test_replies_far_below_their_limit_run_many_at_once():
    steps = follow([2] * 100, 41, [5] * 100, 64, 21)
    assert len(steps[0]) == 2 and max(map(len, steps)) == 10  # of 42 pages, each row is allowed 4


def test_replies_that_reach_their_limit_are_never_preempted():
    steps = follow([2] * 10, 41, [41] * 10, 64, 21)
    assert set(map(len, steps)) == {2} and not repeated_steps(steps, [41] * 10)


def test_the_latest_rows_give_way_when_replies_turn_long():
    lengths = [2] * 4 + [41] * 8
    steps = follow([2] * 6, 41, lengths, 64, 21)
    assert repeated_steps(steps, lengths) and sum(4 in rows for rows in steps) == 40
