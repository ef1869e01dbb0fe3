from contextlib import suppress

import msgpack
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rmgr.model.errors import Refusal
from rmgr.wire.framing import MAX_FRAME_BYTES, FrameReader, MalformedFrame, OversizedFrame, frames
from rmgr.wire.jointoken import JoinToken, decode_join_token, fingerprint
from rmgr.wire.messages import MAX_INDICES, FromAgent, GetCa, Order, Report, Vector

MESSAGES = [GetCa(), Vector(1, 2.0, {"ut": 0.5}), Report("41.7", 2, "running", started=True)]


def reader(data=b"", **options):
    frame_reader = FrameReader(msgspec.msgpack.Decoder(FromAgent), **options)
    frame_reader.feed(data)
    return frame_reader


def framed(body):
    return len(body).to_bytes(4) + body


def test_frames_arrive_byte_by_byte_or_all_at_once():
    slow, read = reader(), []
    for byte in frames(MESSAGES):
        slow.feed(bytes([byte]))
        read += iter(slow.next, None)
    assert (read, slow.buffered()) == (MESSAGES, 0)
    assert list(iter(reader(frames(MESSAGES)).next, None)) == MESSAGES


def test_an_oversized_frame_is_refused_on_its_length_alone():
    assert reader(MAX_FRAME_BYTES.to_bytes(4)).next() is None
    for oversized in (reader((MAX_FRAME_BYTES + 1).to_bytes(4)), reader(frames(MESSAGES[1:]), limit=8)):
        with pytest.raises(OversizedFrame):
            oversized.next()


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xc1",
        b"\x82\xa1t\xa5GetCa\xa1x" + b"\x91" * 100_000,
        b"\x81\xa1t\xa2\xff\xfe",
        msgpack.packb({"t": "Order"}),
        msgpack.packb({"t": "Vector", "sequence": -1, "clock": 0, "load": {}}),
        msgpack.packb(
            {"t": "Report", "job": "1", "attempt": 1, "stage": "ended", "run_seconds": float("nan")}
        ),
        frames([Vector(1, 0.0, {str(n): 0.0 for n in range(MAX_INDICES + 1)})])[4:],
    ],
    ids=["empty", "not msgpack", "deep", "not UTF-8", "wrong side", "negative", "NaN", "too many indices"],
)
def test_a_malformed_frame_is_dropped_and_the_next_is_read(body):
    frame_reader = reader(framed(body) + frames([GetCa()]))
    with pytest.raises(MalformedFrame):
        frame_reader.next()
    assert frame_reader.next() == GetCa()


@settings(derandomize=True, max_examples=300)
@given(st.sampled_from(MESSAGES), st.integers(0, 60), st.binary(max_size=8))
def test_a_damaged_frame_is_read_or_dropped_whole(message, at, noise):
    body = frames([message])[4:]
    frame_reader = reader(framed(body[:at] + noise + body[at + 1 :]))
    with suppress(MalformedFrame):
        assert frame_reader.next() is not None
    assert frame_reader.buffered() == 0


def test_unknown_fields_are_ignored():
    newer = {"t": "Vector", "sequence": 1, "clock": 2, "load": {"ut": 0.5}, "colour": [1, {"a": None}]}
    assert reader(framed(msgpack.packb(newer))).next() == MESSAGES[1]


def test_the_msgpack_library_reads_our_frames():
    data = frames([Order((1, 2), "41", 1, "gone")])
    assert int.from_bytes(data[:4]) == len(data) - 4
    assert msgpack.unpackb(data[4:]) == {
        "t": "Order",
        "stamp": [1, 2],
        "job": "41",
        "attempt": 1,
        "want": "gone",
    }


def test_a_join_token_survives_line_breaks_and_says_when_it_is_damaged():
    token = JoinToken(("head:7461", "[::1]:7461"), fingerprint("pem"), "secret")
    text = token.encode()
    assert decode_join_token(f" {text[:30]}\r\n{text[30:]}\n") == token
    for wrong in (text[10:], *(text[:end] for end in range(len(text) - 1))):
        with pytest.raises(Refusal, match="join token"):
            decode_join_token(wrong)
