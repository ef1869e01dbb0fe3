import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rmgr.model.errors import Refusal
from rmgr.model.units import format_duration, format_size, parse_duration, parse_signal, parse_size


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_size, "512M", 512 * 2**20),
        (parse_size, "4GB", 4 * 2**30),
        (parse_size, " 4 gib ", 4 * 2**30),
        (parse_size, "1.5k", 1536),
        (parse_size, "7B", 7),
        (parse_size, "0", 0),
        (parse_duration, "250ms", 0.25),
        (parse_duration, "1H 30m", 5400),
        (parse_duration, "2d", 172800),
        (parse_duration, "100:00:05", 360005),
        (parse_duration, "0", 0),
        (parse_signal, "sigusr1", signal.SIGUSR1),
        (parse_signal, "15", 15),
    ],
)
def test_reads(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (parse_size, "8", "write 8M or 8G"),
        (parse_size, "-1G", "not a size"),
        (parse_size, "1,5G", "not a size"),
        (parse_size, "99999P", "too large"),
        (parse_duration, "90", "write 90s"),
        (parse_duration, "10:30", "not a duration"),
        (parse_duration, "1:60:00", "not a duration"),
        (parse_duration, "9999w", "over 100 years"),
        (parse_signal, "TREM", "did you mean 'TERM'"),
        (parse_signal, "0", "not a signal"),
    ],
)
def test_refuses(parse, text, cause):
    with pytest.raises(Refusal, match=cause):
        parse(text)


def test_formats():
    assert [format_size(size) for size in (0, 1023, 1536, 2**30)] == ["0B", "1023B", "1.5K", "1G"]
    assert [format_duration(span) for span in (0, 0.25, 45, 5400, 90000)] == [
        "0s",
        "250ms",
        "45s",
        "1h30m",
        "1d1h",
    ]


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 2**50), st.integers(0, 10**9))
def test_what_is_printed_reads_back_nearly(size, seconds):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05)
