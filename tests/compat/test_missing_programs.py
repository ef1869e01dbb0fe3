"""A program that a dialect hands to a shell, on hosts that lack it."""

import pytest

from rmgr.compat import programs
from tests.compat.installed import Site
from tests.e2e.test_recovery import half_mounted

__all__ = ["half_mounted"]


def test_arrays_avoid_the_host_that_lacks_their_program_or_interpreter(lab, half_mounted):
    # One each, since the master remembers which hosts lack a program.
    for name in ("prog", "other"):
        (half_mounted / name).symlink_to("/bin/true")
    (half_mounted / "sh").symlink_to("/bin/sh")
    (lab.work / "i.sh").write_text(f"#!{half_mounted}/sh\ntrue\n")
    (lab.work / "i.sh").chmod(0o755)
    lsf, sge, pbs = (Site(lab, dialect) for dialect in ("lsf", "sge", "pbs"))
    for site, line in [
        (lsf, f"bsub -J 'z[1-6]' {half_mounted}/prog"),
        (lsf, "bsub -J 'z[1-6]' ./i.sh"),
        (sge, f"qsub -cwd -t 1-6 -b y {half_mounted}/other"),
        (pbs, "qsub -J 1-6 i.sh"),
    ]:
        array = site.submit(line, SHELL="/bin/bash")
        assert lab.wait(array)["counts"]["done"] == 6, line
        tries = lab.api("GET", f"/v1/attempts?job={array}")["items"]
        assert {each["end_reason"] for each in tries if "bad" in each["hosts"]} == {"cannot_start"}, line


def test_a_job_whose_program_no_host_has_fails_with_the_cause(lab):
    lab.start()
    lsf, pbs = Site(lab, "lsf"), Site(lab, "pbs")
    assert "/no/such" in pbs.run("qsub -W block=true", input="#!/no/such\ntrue\n", status=125).stderr
    assert "/no/such" in lsf.run("bsub -K /no/such", status=125).stderr
    lsf.run("bsub -K '/no/such || exit 7'", status=7)


@pytest.mark.parametrize(
    ("line", "needed"),
    [
        ("/a/b", ["/a/b"]),
        ("./b 'x; y' \"$HOME | z\" >out 2>&1 && c", ["./b"]),
        ("'/a/b' x", ["/a/b"]),
        *((f"/a/b {rest}", []) for rest in ("|| c", "; c", "| c", "& c", "\nc", "$(c)", '"$(c)"', "`c`")),
        *((line, []) for line in ("b /a", "A=/a b", "~/b", "$HOME/b", "/a/*", "/a/b$X")),
    ],
)
def test_only_a_line_that_does_nothing_without_its_program_needs_it(line, needed):
    assert programs.of_line("/bin/sh", line, may_change_directory=False) == needed


def test_a_relative_path_is_left_to_a_shell_whose_login_files_may_change_directory():
    assert programs.of_line("/bin/bash", "./b", may_change_directory=True) == []
