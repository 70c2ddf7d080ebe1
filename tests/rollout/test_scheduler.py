from hypothesis import given
from hypothesis import strategies as st

from posttrain.rollout.scheduler import Group, Scheduler, Sequence

LIMIT = 20


@given(
    st.lists(
        st.tuples(st.integers(1, 48), st.lists(st.integers(1, LIMIT), min_size=1, max_size=6)), max_size=6
    ),
    st.integers(1, 9),
    st.integers(48 + 32, 400),
)
def test_everything_finishes_and_no_slot_is_shared(shapes, batch, slots):
    groups, lengths = [Group([0] * prompt) for prompt, _ in shapes], {}
    for group, (_, wanted) in zip(groups, shapes, strict=True):
        group.sequences = [Sequence(group) for _ in wanted]
        lengths |= zip(group.sequences, wanted, strict=True)
    scheduler, owners = Scheduler(groups, LIMIT, batch, slots), {}

    def cached(owner, count):
        return [(owner.slot + at, (owner, at)) for at in range(count)]

    while any(work := scheduler.next_pass()):
        advancing, starting = work
        assert len(advancing) <= batch
        for group in starting:
            owners.update(cached(group, len(group.prompt_ids)))
        for sequence in advancing:
            owners.update(cached(sequence, len(sequence.token_ids))[-1:])
        for each in advancing:
            needed = cached(each.group, len(each.group.prompt_ids)) + cached(each, len(each.token_ids))
            assert all(owners[slot] == token for slot, token in needed)
        for sequence in advancing + [each for group in starting for each in group.sequences]:
            sequence.token_ids.append(0)
            sequence.finish_reason = "stop" if len(sequence.token_ids) == lengths[sequence] else None
    assert {sequence: len(sequence.token_ids) for sequence in lengths} == lengths
    assert max(owners, default=0) < slots
