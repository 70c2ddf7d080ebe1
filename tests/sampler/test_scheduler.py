"""The scheduler against a make-believe cache, whose slots hold the names of the tokens written to them."""

import random

from hypothesis import given
from hypothesis import strategies as st

from posttrain.sampler import SamplingParams
from posttrain.sampler.scheduler import Group, Scheduler, Sequence


def run(shapes, limit, batch, blocks, pauses=False, seed=0):
    """`shapes` holds each prompt's length and its responses'. Returns the tokens fed in each pass."""
    scheduler, chance, lengths = Scheduler(batch, prefill_tokens=40), random.Random(seed), {}
    scheduler.blocks.grow(blocks)
    for prompt, wanted in shapes:
        group = Group(sampling=SamplingParams(len(wanted), limit), pauses=pauses)
        group.token_ids = [(id(group), at) for at in range(prompt)]
        group.sequences = [Sequence(group.sampling, None, group=group) for _ in wanted]
        lengths |= zip(group.sequences, wanted, strict=True)
        scheduler.add(group)

    cache, fed = {}, []
    while not scheduler.is_empty:
        for each in [each for each in lengths if each.paused]:
            if not (left := lengths[each] - len(each.token_ids)):
                scheduler.finish(each)
            elif chance.random() < 0.1:
                each.start_turn(
                    [(id(each), len(each.token_ids) + at) for at in range(chance.randrange(left))]
                )
                scheduler.resume(each)
        if not scheduler.has_work:
            continue
        work = scheduler.schedule()
        slots = [16 * block + at for block in work.block_table for at in range(16)]
        assert len(work.advancing) <= batch and len(set(slots)) == len(slots) and max(slots) < 16 * blocks
        for token, (_, _, own, index) in zip(work.tokens, work.slot_mapping, strict=True):
            cache[slots[own + index]] = token
        texts = [each.group.token_ids + each.token_ids for each in work.advancing]
        for row, text in zip(
            work.logit_indices, texts + [each.token_ids for each in work.starting], strict=True
        ):
            prompt, length, own, index = work.slot_mapping[row]
            assert [
                cache[slot] for slot in slots[prompt : prompt + length] + slots[own : own + index + 1]
            ] == text
        drawn = work.advancing + [each for group in work.starting for each in group.sequences]
        for each in drawn:
            each.token_ids.append((id(each), len(each.token_ids)))
            if len(each.token_ids) == lengths[each] or (pauses and chance.random() < 0.1):
                each.finish_reason = "stop"
        scheduler.retire(drawn)
        fed.append(len(work.tokens))
    assert {sequence: len(sequence.token_ids) for sequence in lengths} == lengths
    assert scheduler.blocks.free == blocks
    return fed


@given(
    st.lists(st.tuples(st.integers(1, 48), st.lists(st.integers(1, 64), min_size=1, max_size=6)), max_size=6),
    st.integers(1, 9),
    st.integers(3 + 4, 20),
    st.booleans(),
    st.integers(0, 99),
)
def test_everything_finishes_and_each_token_sees_its_own_text(shapes, batch, blocks, pauses, seed):
    run(shapes, 64, batch, blocks, pauses, seed)


def needed(shapes):
    return sum(prompt + sum(lengths) - len(lengths) for prompt, lengths in shapes)


def test_short_responses_share_a_cache_that_holds_two_of_the_longest():
    shapes = [(16, [20] * 8)] * 8
    fed = run(shapes, 512, batch=64, blocks=66)
    assert sum(fed) == needed(shapes)
    assert len(fed) < 64 * 20 / 2 / 4  # Four times fewer passes than running two at a time.


def test_a_full_cache_does_not_thrash():
    chance = random.Random(0)
    mixed = [(30, [chance.choice([3, 40, 256]) for _ in range(8)]) for _ in range(8)]
    assert needed(mixed) < sum(run(mixed, 256, batch=64, blocks=80)) < 1.25 * needed(mixed)
    longest = [(30, [256] * 4)] * 2
    assert sum(run(longest, 256, batch=64, blocks=40)) == needed(longest)
