import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from morph_trl.fastpath.plan import TokenRow, plan_passes

ROWS = st.lists(
    st.builds(TokenRow, st.lists(st.integers(0, 2), min_size=1, max_size=9).map(np.array), st.integers(0, 1)),
    min_size=1,
    max_size=10,
)


@given(ROWS, st.integers(1, 40))
def test_each_row_is_found_whole_in_one_pass_within_the_budget(rows, budget):
    plans = plan_passes(rows, budget)
    assert sorted(member for plan in plans for member in plan.members) == list(range(len(rows)))
    for plan in plans:
        assert len(plan.tokens) <= max(budget, *(len(rows[member].tokens) for member in plan.members))
        for member, path in zip(plan.members, plan.paths, strict=True):
            row = rows[member]
            assert plan.tokens[path].tolist() == row.tokens.tolist()
            assert (plan.positions[path] - row.first_position).tolist() == list(range(len(path)))


@given(ROWS)
def test_each_distinct_prefix_is_computed_once(rows):
    prefixes = {(row.first_position, *row.tokens[: end + 1]) for row in rows for end in range(len(row.tokens))}
    (plan,) = plan_passes(rows, budget=1000)
    assert len(plan.tokens) == len(prefixes)


@given(ROWS, st.integers(1, 40))
def test_shared_prefixes_can_count_toward_the_budget(rows, budget):
    for plan in plan_passes(rows, budget, count_shared=True):
        assert len(plan.members) == 1 or sum(map(len, plan.paths)) <= budget


def test_passes_end_between_groups():
    rows = [TokenRow(np.array([group] * 40 + [member] * 10)) for member in range(10, 14) for group in range(3)]
    plans = plan_passes(rows, budget=140)  # a group takes 80 tokens, so half of a second one would fit
    assert [sorted(plan.members) for plan in plans] == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]
