from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rmgr.model.errors import Refusal
from rmgr.policy.windows import parse_window

BERLIN = ZoneInfo("Europe/Berlin")
NIGHTS = "Mon-Fri 19:00-07:00, Sat-Sun"
DAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]


def at(moment):
    """`Tue 06:59`, in a week of Berlin's winter."""
    day, time = moment.split()
    return datetime.fromisoformat(f"2024-01-0{DAYS.index(day) + 1}T{time}+01:00").timestamp()


def changes(text, wall, count):
    window = parse_window(text)
    found = []
    for _ in range(count):
        wall = window.next_change(wall, BERLIN)
        word = "open" if window.is_open(wall, BERLIN) else "shut"
        found.append(f"{word} {datetime.fromtimestamp(wall, BERLIN):%a %H:%M}")
    return ", ".join(found)


@pytest.mark.parametrize(
    ("text", "after", "expected"),
    [
        (NIGHTS, "Mon 00:00", "open Mon 19:00, shut Tue 07:00"),
        (NIGHTS, "Fri 12:00", "open Fri 19:00, shut Mon 00:00"),
        ("Fri-Mon", "Wed 12:00", "open Fri 00:00, shut Tue 00:00"),
        ("Sun 22:00-02:00", "Mon 01:00", "shut Mon 02:00, open Sun 22:00"),
        ("Fri 19:00-Mon 07:00", "Tue 00:00", "open Fri 19:00, shut Mon 07:00"),
        ("20-8:30", "Sun 12:00", "open Sun 20:00, shut Mon 08:30"),
        ("Mon Wed 09:00-24:00", "Mon 09:00", "shut Tue 00:00, open Wed 09:00"),
        ("Tue 8-12 13-17", "Tue 09:00", "shut Tue 12:00, open Tue 13:00"),
        ("Tue 8-12, Tue 10-14", "Tue 09:00", "shut Tue 14:00, open Tue 08:00"),
        ("Sat,Sun", "Tue 09:00", "open Sat 00:00, shut Mon 00:00"),
        ("\ufeffMONDAY \u2013 thurs\t19:00 - 7:00,\r\n", "Thu 20:00", "shut Fri 07:00, open Mon 19:00"),
    ],
)
def test_openings_and_closings(text, after, expected):
    assert changes(text, at(after), 2) == expected


def test_the_start_is_inside_and_the_end_is_not_whatever_was_asked_before():
    window = parse_window(NIGHTS)
    assert window.text == NIGHTS
    assert not window.is_open(at("Tue 07:00"), BERLIN)
    assert window.is_open(at("Tue 07:00") - 0.001, BERLIN)
    assert window.is_open(at("Mon 19:00"), BERLIN)
    assert not window.is_open(at("Mon 19:00"), UTC)


@pytest.mark.parametrize("text", ["Mon-Sun", "00:00-24:00", "7-19, 19-7", "Wed-Tue"])
def test_a_window_that_never_closes(text):
    window = parse_window(text)
    assert window.is_open(at("Mon 00:00"), BERLIN)
    assert window.next_change(at("Mon 00:00"), BERLIN) is None


def test_daylight_saving():
    spring, autumn = (datetime(2024, *day, 20, tzinfo=BERLIN).timestamp() for day in ((3, 30), (10, 26)))
    assert parse_window("20-7").next_change(spring, BERLIN) - spring == 10 * 3600
    assert parse_window("20-7").next_change(autumn, BERLIN) - autumn == 12 * 3600
    assert changes("02:30-04:00", spring, 2) == "open Sun 03:00, shut Sun 04:00"
    assert changes("02:10-02:50", spring, 1) == "open Mon 02:10"
    assert changes("02:10-02:50", autumn, 3) == "open Sun 02:10, shut Sun 02:50, open Sun 02:10"


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.integers(0, 6),
    st.lists(st.integers(0, 47), min_size=2, max_size=2, unique=True),
    st.sampled_from(["Europe/Berlin", "America/Santiago", "Australia/Lord_Howe"]),
    st.sampled_from([(3, 28), (4, 3), (9, 4), (10, 2), (10, 23)]),
)
def test_a_window_follows_the_wall_clock(day, halves, zone_name, date):
    zone, (start, end) = ZoneInfo(zone_name), halves
    window = parse_window(f"{DAYS[day]}-Sun {start // 2}:{start % 2 * 3}0-{end // 2}:{end % 2 * 3}0")

    def expected(wall):
        local = datetime.fromtimestamp(wall, zone)
        since_start = (local.weekday() * 48 + local.hour * 2 + local.minute // 30 - start) % (7 * 48)
        return since_start // 48 >= day and since_start % 48 < (end - start) % 48

    first = int(datetime(2024, *date, tzinfo=UTC).timestamp())
    for wall in range(first, first + 7 * 86400, 1800):
        assert window.is_open(wall, zone) == expected(wall)
        assert (window.next_change(wall, zone) == wall + 1800) == (expected(wall) != expected(wall + 1800))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" , ", "empty"),
        ("Mon-Fry", "did you mean 'Fri'"),
        ("25:00-07:00", "'25:00' is not a time"),
        ("19:60-07:00", "'19:60' is not a time"),
        ("Mon 19:00", "neither days"),
        ("7pm-7am", "neither days"),
        ("07:00-07:00", "ends when it starts"),
        ("Mon 9-17 Tue 9-12", "comma"),
        ("Mon,Wed 9-17", "ambiguous"),
        ("Mon, " * 1000, "too long"),
    ],
)
def test_a_bad_window_is_refused_with_the_cause(text, words):
    with pytest.raises(Refusal, match=words) as caught:
        parse_window(text)
    assert caught.value.code == "invalid"
