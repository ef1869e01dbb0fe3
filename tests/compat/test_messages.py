"""What the commands say of misspelt names, pasted text and other slips, on a real cluster."""

import re
from datetime import UTC, datetime, timedelta

from tests.compat.installed import Site
from tests.compat.test_outages import sites

__all__ = ["sites"]


def test_a_listing_refuses_a_name_that_the_cluster_has_never_had(sites, lab):
    for command in (["jobs"], ["usage"], ["usage", "--swf"]):
        for option in ("--user", "--queue", "--host"):
            done = lab.rmgr(*command, option, "nosuch", status=1)
            assert done.stdout == "" and "'nosuch'" in done.stderr
    for dialect, command in (("lsf", "bjobs"), ("sge", "qstat"), ("pbs", "qstat")):
        done = sites[dialect].run(f"{command} -u nosuch", status=None)
        assert done.returncode and "no user 'nosuch'" in done.stderr
        sites[dialect].run(f"{command} -u $USER", USER="nosuch")


def test_a_user_with_history_and_no_account_is_no_slip(lab):
    lab.start()
    lab.wait(lab.submit("true", token=lab.token("gone")))
    lab.rmgr("jobs", "--user", "gone")
    lab.rmgr("usage", "--user", "gone", "--until", "2001-01-01")


def test_the_advice_for_another_systems_script_can_be_typed(lab):
    lab.start()
    site = Site(lab, "lsf")
    (lab.work / "p.sh").write_text("#PBS -N x\ntrue\n")
    advice = site.run("rmgr submit p.sh", status=1).stderr.strip().rpartition(": ")[2]
    site.run(f"{advice} && qsub -h p.sh", HOME=str(lab.work))
    (lab.work / "s.sh").write_text("#SBATCH -n 2\ntrue\n")
    advice = site.run("bsub <s.sh", status=255).stderr.rpartition(": ")[2].rpartition(". Job not")[0]
    site.run(f"{advice} && sbatch -H s.sh", HOME=str(lab.work))
    said = site.run("rmgr submit -", input="#OAR -l core=2\ntrue\n", status=1).stderr
    assert "rmgr has no such command" in said and "submit it with" not in said


def test_bsub_names_pasted_quotes_and_huge_numbers_and_keeps_text(lab):
    lab.start()
    site = Site(lab, "lsf")
    assert "curly quote" in site.run("bsub -J \u201ca b\u201d true", status=None).stderr
    assert "too large" in site.run(f"bsub -sp {'9' * 20} true", status=None).stderr
    for command in ("bsub -H -J", "rmgr submit --hold --name"):
        job = site.submit(f"{command} '\u201ca b\u201d' -- echo \u201cc d\u201d")
        assert lab.job(job)["name"] == "\u201ca b\u201d"


def test_why_gives_one_of_several_hosts_as_an_example(lab):
    lab.start(hosts=["a", "b"])
    lab.rmgr("close", "a", "b")
    assert "2 hosts, for example: " in lab.rmgr("why", lab.submit("true")).stdout


def test_restore_gives_the_backups_time_by_the_local_clock(lab):
    lab.start()
    said = Site(lab, "lsf").run("rmgr backup b >&2 && rmgr restore b --dir new", TZ="EAST-9").stdout
    shown = datetime.fromisoformat(re.search("backup of (.*) into", said)[1] + "+09:00")
    assert abs(shown - datetime.now(UTC)) < timedelta(hours=1)
