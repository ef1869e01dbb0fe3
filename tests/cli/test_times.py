import time

import pytest

from rmgr.frontend.times import parse_time
from rmgr.model.errors import Refusal

# The clocks go forward on Sunday the 28th.
FRIDAY_NOON = "2027-03-26T11:00:00Z"


@pytest.fixture(autouse=True)
def berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("19:00", "2027-03-26T18:00:00Z"),
        ("8:00", "2027-03-27T07:00:00Z"),
        ("Tue 8:00", "2027-03-30T06:00:00Z"),
        ("next tuesday", "2027-03-29T22:00:00Z"),
        ("friday 13:00", "2027-03-26T12:00:00Z"),
        ("friday 11:00", "2027-04-02T09:00:00Z"),
        ("next friday 13:00", "2027-04-02T11:00:00Z"),
        ("+2d", "2027-03-28T11:00:00Z"),
        ("2027-10-31 02:30+01:00", "2027-10-31T01:30:00Z"),
    ],
)
def test_a_time_has_the_offset_of_its_own_day(text, meant):
    assert parse_time(text, 1, FRIDAY_NOON) == meant


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sunday 2:30", "clocks go forward"),
        ("2027-10-31 02:30", r"'2027-10-31 02:30\+02:00' or '2027-10-31 02:30\+01:00'"),
        ("t 8:00", "not a time"),
        ("25:00", "not a time"),
        ("", "not a time"),
    ],
)
def test_a_time_that_is_in_doubt_is_refused(text, cause):
    with pytest.raises(Refusal, match=cause):
        parse_time(text, 1, FRIDAY_NOON)


def test_the_past_is_searched_backwards():
    assert parse_time("monday", -1, FRIDAY_NOON) == "2027-03-21T23:00:00Z"
