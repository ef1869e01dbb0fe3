import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rmgr.model.errors import Refusal
from rmgr.model.ranges import ArrayIndices, RangeSet

numbers = st.sets(st.integers(0, 20))


def range_set(members):
    result = RangeSet()
    for number in members:
        result.add(number)
    return result


@settings(derandomize=True)
@given(numbers, numbers)
def test_a_range_set_acts_like_a_set(left, right):
    ours, other = range_set(left), range_set(right)
    for result, expected in (
        (ours | other, left | right),
        (ours & other, left & right),
        (ours - other, left - right),
    ):
        assert (list(result), len(result), bool(result)) == (sorted(expected), len(expected), bool(expected))
        assert result.bounds == sorted(set(result.bounds))
        assert {number for number in range(-1, 22) if number in result} == expected


def test_indices_and_positions():
    indices = ArrayIndices("20, 1-8:3,10-11%2")
    assert (indices.size, indices.limit) == (6, 2)
    assert [indices.index_at(position) for position in range(6)] == [1, 4, 7, 10, 11, 20]
    assert [indices.position_of(index) for index in (0, 1, 2, 7, 11, 20, 21)] == [
        None,
        0,
        None,
        2,
        4,
        5,
        None,
    ]
    assert indices.describe(RangeSet((1, 4, 5, 6))) == "4-7:3,10,20"


def test_a_huge_array_is_only_counted():
    assert ArrayIndices(f"1-{2**53}").size == 2**53


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not an array range"),
        ("1-", "not an array range"),
        ("-1", "not an array range"),
        ("1 2", "not an array range"),
        ("5-1", "holds no index"),
        ("1-5:0", "holds no index"),
        ("1-5,5", "overlap at 5"),
        ("1-5%0", "limit"),
        ("1-" + "9" * 20, "is over"),
    ],
)
def test_a_wrong_array_is_refused(text, cause):
    with pytest.raises(Refusal, match=cause):
        ArrayIndices(text)
