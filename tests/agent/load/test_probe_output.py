import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rmgr_agent.load.probe_output import ProbeOutput

UNITS = {"heat": "number", "fan": "share", "scratch": "bytes", "age": "seconds"}


def read(*chunks):
    complaints, values = [], {}
    output = ProbeOutput(["heat"], UNITS, complaints.append)
    for chunk in chunks:
        values |= output.feed(chunk)
    return values, complaints


@pytest.mark.parametrize(
    ("text", "values"),
    [
        (b"42\n", {"heat": 42}),
        (b"\xef\xbb\xbf -4.5e1 \r\n\r\n", {"heat": -45}),
        (b"1\n2\n3\n4", {"heat": 3}),
        (b"HEAT\t5 fan 50%\n", {"heat": 5, "fan": 0.5}),
        (b"scratch 2G age 90\nage 2m\n", {"scratch": 2**31, "age": 120}),
        (b"2 heat 5 fan 1\n", {"heat": 5, "fan": 1}),
        (b"1 heat 5 1 heat 6\n", {"heat": 6}),
        (b"2 heat 5\nfan\n1\n", {"heat": 5, "fan": 1}),
        (b"1 heat 55 ", {"heat": 55}),
        (b"fan 1\n" + b"".join(b"heat %d\n" % n for n in range(500)), {"fan": 1, "heat": 499}),
    ],
)
def test_good_output_in_one_piece_and_byte_by_byte(text, values):
    assert read(text) == (values, [])
    assert read(*(bytes([byte]) for byte in text)) == (values, [])


@pytest.mark.parametrize(
    "line",
    [
        *(b"nan", b"inf", b"-Infinity", b"1e999", b"1,5", b"1_0", b"hot", b"\xff\x00\x1b", b"heat nan"),
        *(b"heat 1 fan", b"1 2", b"2 heat 9", b"1 heat 9 fan", b"other 5"),
        pytest.param(b"0" * 70000, id="overlong"),
    ],
)
def test_a_bad_line_is_skipped_with_a_complaint(line):
    values, complaints = read(b"7\n", line + b"\n", b"1 age 3\n")
    assert values == {"heat": 7, "age": 3}
    assert len(complaints) == 1 and complaints[0].isprintable() and len(complaints[0]) < 200


def test_the_tail_of_an_overlong_line_is_not_a_value():
    values, complaints = read(b"x" * 70000, b"x" * 70000, b"5\nfan 1\n")
    assert (values, len(complaints)) == ({"fan": 1}, 1)


def test_an_elims_text_resources_do_not_spoil_its_numbers():
    assert read(b"3 kernel 6.1-rt fan - heat 5\n")[0] == {"heat": 5}


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from([*b"heat fan xfan 0 1 2 nan \xff".split(), b" ", b"\t", b"\n", b"\n" * 40])))
def test_any_output_gives_finite_values_of_known_indices(pieces):
    for values, _ in (read(*pieces), read(b"".join(pieces))):
        assert values.keys() <= UNITS.keys() and all(map(math.isfinite, values.values()))
