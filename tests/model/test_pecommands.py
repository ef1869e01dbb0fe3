import pytest

from rmgr.model.errors import Refusal
from rmgr.model.pecommands import expand_pe_command


def test_a_value_stays_one_argument_and_is_not_expanded_again():
    values = {"job_name": "a b; '$pe'", "pe": "mpi", "pe_slots": "4"}
    words = expand_pe_command("start $job_name 'n $pe_slots' ${pe}_x $fs_stdin_host $$HOME", values)
    assert words == ["start", "a b; '$pe'", "n 4", "mpi_x", "", "$HOME"]


def test_none_is_no_command():
    assert expand_pe_command(" NONE ", {}) == []


@pytest.mark.parametrize(
    ("command", "cause"),
    [("go $pe_hostfil", "did you mean 'pe_hostfile'"), ("root@/bin/go", "'root@'"), ("go 'a", "quotation")],
)
def test_refusals(command, cause):
    with pytest.raises(Refusal, match=cause):
        expand_pe_command(command, {})
