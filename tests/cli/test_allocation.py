from pathlib import Path

import pytest

from rmgr.model.errors import Refusal
from rmgr.model.hostfile import parse_hostfile
from rmgr.model.placement import Share, place_tasks
from rmgr.model.textfile import decode_text

SHARES = [Share("a", 2), Share("b", 2, 3), Share("c", 1)]
SAMPLES = Path(__file__).parents[3] / "shared/data/mpi"


def read_hosts(content):
    return parse_hostfile(decode_text(content, "hosts", errors="replace"))


@pytest.mark.parametrize(
    ("by", "hosts"),
    [("slot", "aab"), ("slot", "aabbc"), ("node", "abcab"), ("slot", "aabbcabcac"), ("node", "abcababcac")],
)
def test_placement(by, hosts):
    assert "".join(place_tasks(SHARES, len(hosts), by, oversubscribe=len(hosts) > 5)) == hosts


def test_placement_keeps_to_slots_and_max_slots():
    with pytest.raises(Refusal, match="--oversubscribe"):
        place_tasks(SHARES, 6)
    with pytest.raises(Refusal, match="max_slots, 3"):
        place_tasks([Share("b", 2, 3)], 4, oversubscribe=True)


@pytest.mark.parametrize(
    "content",
    [
        b"a slots=2 max_slots=4\nb slots=1\n",
        b"\xef\xbb\xbfa\tSLOTS = 2  max-slots=4 # caf\xc3\xa9\r\n\r\nb:1",
        b"# caf\xe9\na slots=1 max_slots=2\nb cpu=1\na slots=1 max_slots=2\n",
        "a slots=2 max_slots=4\r\nb slots=1 max_slots=0\r\n".encode("utf-16"),
    ],
)
def test_host_files_read_alike(content):
    assert read_hosts(content) == [{"name": "a", "slots": 2, "max_slots": 4}, {"name": "b", "slots": 1}]


def test_bare_names_are_slots_once_one_repeats():
    assert read_hosts(b"b\na\n") == ["b", "a"]
    assert read_hosts(b"b\na\nb\n") == [{"name": "b", "slots": 2}, {"name": "a", "slots": 1}]


@pytest.mark.parametrize(
    "content", [b"", b"a slots=0", b"a slots=x", b"a 4", b"a slots=3 max_slots=2", b"slots=2"]
)
def test_bad_host_files_are_refused(content):
    with pytest.raises(Refusal, match=r"line 1|no host"):
        read_hosts(content)


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample host files are absent")
def test_real_host_files():
    parsed = {path.stem: read_hosts(path.read_bytes()) for path in SAMPLES.iterdir()}
    assert parsed["bare-names"] == ["c5", "c6", "c7", "c8"]
    assert parsed["repeated-host"] == [{"name": "olive1", "slots": 16}]
    assert parsed["max-slots"][1] == {"name": "worker", "slots": 1, "max_slots": 1}
