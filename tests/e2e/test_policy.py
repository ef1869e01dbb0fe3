"""Job control on real processes."""

import os
import pty
import subprocess
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from tests.e2e.lab import ROOT, Counter, Probe, eventually

CPUS = len(os.sched_getaffinity(0))


def test_lock_returns_once_the_job_stands_still_or_names_the_host(lab):
    lab.start(inactivity_limit=600)
    counter = Counter(lab)
    id = lab.submit(counter.loop)
    counter.moves()
    lab.rmgr("lock", "--for", "2s")
    assert counter.stands_still()
    counter.moves()
    lab.agents["a"].kill()
    done = lab.rmgr("lock", "a", status=1)
    assert "a has not confirmed" in done.stdout + done.stderr
    assert (lab.job(id)["state"], lab.codes(id)) == ("running", ["host_lock", "suspending"])


def test_a_probe_stops_and_resumes_a_job_and_why_says_what_must_happen(lab):
    heat = Probe(lab)
    lab.start(f"{heat.toml}[queues.normal]\nsched = {{heat = 60}}\nstop = {{heat = 85}}")
    counter = Counter(lab)
    id = lab.submit(counter.loop)
    counter.moves()
    heat.set(91)
    reason = lab.until(id, "suspended")["reasons"][0]
    assert [reason[key] for key in ("code", "host", "index", "value", "threshold")] == [
        "load",
        "a",
        "heat",
        91,
        85,
    ]
    heat.set(70)
    assert counter.stands_still()
    assert "heat on a is 70 and must be within its sched threshold, 60" in lab.rmgr("why", id).stdout
    assert lab.host()["status"] == "busy"
    assert lab.json("hosts", "--where", "heat > 80") == []
    assert lab.json("query", "a", "heat", "ncpus", "max_load")[0]["value"] == 70
    heat.set(60)
    counter.moves()


def test_an_elim_supplies_a_shared_index_from_one_reporter_at_a_time(lab):
    config = """
        [indices.licences]
        command = 'while :; do echo "2 licences $(cat $LAB/$RMGR_HOST.count) scratch 5"; sleep 0.1; done'
        shared = true
        [indices.scratch]
    """
    for host, count in (("a", 3), ("b", 4)):
        (lab.root / f"{host}.count").write_text(str(count))
    lab.start(config, inactivity_limit=10)
    eventually(lambda: lab.host()["load"]["licences"] == 3)
    lab.add_agent("b")
    eventually(lambda: lab.host("b")["load"]["scratch"] == 5)
    assert lab.host("b")["load"]["licences"] == 3
    lab.agents["a"].kill()
    eventually(lambda: lab.host("b")["load"]["licences"] == 4)


@pytest.fixture
def background():
    """The share of the CPUs that is in use already. Thresholds are set above it."""
    used = psutil.cpu_percent(interval=1) / 100
    if (1 - used) * os.cpu_count() < 0.8:
        pytest.skip("needs one idle CPU")
    return used


@pytest.mark.alone
def test_a_cpu_hog_outside_rmgr_suspends_the_job_until_it_ends(lab, cgroup, background):
    room = min(1 / os.cpu_count(), 1 - background)
    sched, stop = background + 0.4 * room, background + 0.7 * room
    config = f"[queues.normal]\nsched = {{ut_other = {sched}}}\nstop = {{ut_other = {stop}}}"
    lab.start(config, cgroup=cgroup)
    counter = Counter(lab)
    id = lab.submit(counter.loop)
    counter.moves()
    with subprocess.Popen(["sh", "-c", "while :; do :; done"], env=lab.env) as hog:
        try:
            assert lab.until(id, "suspended")["reasons"][0]["index"] == "ut_other"
            assert counter.stands_still()
        finally:
            hog.kill()
    lab.wait_for_ticks(20)
    counter.moves()


@pytest.mark.alone
def test_jobs_that_load_every_cpu_do_not_suspend_themselves(lab, cgroup, background):
    room = 1 - background
    stop = f"ut_other = {background + 0.5 * room}, ut = {background + 0.8 * room}"
    config = f'[hosts."*"]\nslots = {CPUS}\nstop = {{{stop}}}'
    lab.start(config, hosts=("a", "b"), cgroup=cgroup, exchange_interval='"500ms"')
    # On each of two agents of one machine: short-lived children on every CPU, for five seconds.
    burn = "timeout 5 sh -c 'while :; do /bin/true; done'"
    shell = f"sleep 1; for n in $(seq {CPUS}); do {burn} & done; wait"
    eventually(lambda: all(lab.host(name)["status"] == "ok" for name in "ab"))
    ids = [lab.submit(shell, hosts=[name]) for name in "ab"]
    eventually(lambda: lab.wait_for_ticks(4) or "spared" in lab.why(ids[0])["summary"])
    assert [lab.wait(id)["state"] for id in ids] == ["done", "done"]
    assert "job.suspended" not in {event["type"] for event in lab.events()}


@pytest.mark.alone
def test_a_keystroke_on_a_real_terminal_suspends_but_a_jobs_own_terminal_does_not(lab):
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        ["cat"], stdin=theirs, stdout=subprocess.DEVNULL, start_new_session=True, env=lab.env
    ) as reader:
        try:
            lab.start('[hosts.a]\nslots = 2\nsched = {it = "2s"}\nstop = {it = "1s"}')
            counter = Counter(lab)
            id = lab.submit(counter.loop)
            counter.moves()
            assert (
                "typed"
                in lab.rmgr(
                    "run", "--pty", "--", "sh", "-c", "sleep 1; head -n 1; sleep 1", input="typed\n"
                ).stdout
            )
            assert "job.suspended" not in {event["type"] for event in lab.events()}
            os.write(ours, b"x\n")
            assert lab.until(id, "suspended")["reasons"][0]["index"] == "it"
            counter.moves()
        finally:
            reader.kill()
            os.close(ours)
            os.close(theirs)


def test_a_closing_window_warns_and_then_suspends(lab):
    def config(start_hours, end_hours):
        start, end = (
            f"{datetime.now(UTC) + timedelta(hours=hours):%H:%M}" for hours in (start_hours, end_hours)
        )
        return f'[queues.normal]\nrun_window = "{start}-{end}"\nwindow_signal = "USR1"'

    lab.start(config(-2, 2), timezone='"UTC"', control_interval='"1s"')
    counter = Counter(lab)
    id = lab.submit(f"trap 'echo warned' USR1; {counter.loop}")
    counter.moves()
    lab.reload(config(1, 2), timezone='"UTC"', control_interval='"1s"')
    assert lab.until(id, "suspended")["reasons"][0]["code"] == "window"
    assert "warned" in lab.output(id)
    lab.reload(config(-2, 2), timezone='"UTC"')
    counter.moves()


def test_the_queues_commands_run_around_the_job_in_order(lab, cgroup):
    steps = {
        step: f"echo {step} $RMGR_JOB_ID $RMGR_EXIT_STATUS" for step in ("pre", "post", "suspend", "resume")
    }
    lab.start(
        "[queues.normal]\n" + "".join(f"{step}_command = '{text}'\n" for step, text in steps.items()),
        cgroup=cgroup,
    )
    counter = Counter(lab)
    (lab.work / "rmgr-1.out").write_text("from an earlier job\n")
    id = lab.submit(f"echo main; {counter.loop}; exit 3")
    counter.moves()
    for cycle in (1, 2):
        lab.rmgr("lock", "a")
        assert (lab.output(id).count("suspend"), counter.stands_still()) == (cycle, True)
        lab.rmgr("unlock", "a")
        eventually(lambda cycle=cycle: lab.output(id).count("resume") == cycle)
    counter.finish()
    assert lab.wait(id)["exit_code"] == 3
    assert lab.output(id).splitlines() == ["pre 1", "main", *["suspend 1", "resume 1"] * 2, "post 1 3"]


def test_a_hung_suspend_command_is_cut_off_and_a_warning_signal_comes_first(lab, cgroup):
    lab.start("[queues.normal]\nsuspend_command = 'sleep 100'\ncommand_timeout = '300ms'", cgroup=cgroup)
    counter = Counter(lab)
    id = lab.submit(f"trap 'echo warned' USR2; {counter.loop}", suspend_signal=12)
    counter.moves()
    lab.rmgr("suspend", id)
    assert (lab.job(id)["state"], "warned" in lab.output(id), counter.stands_still()) == (
        "suspended",
        True,
        True,
    )
    lab.rmgr("resume", id)
    counter.finish()
    assert lab.wait(id)["state"] == "done"


def test_a_failed_pre_command_tries_another_host_and_a_post_step_is_never_stopped(lab):
    post = Counter(lab, "post")
    lab.start(
        f"[queues.normal]\npre_command = 'test $RMGR_HOST = b'\npost_command = '{post.loop}'",
        hosts=("a", "b"),
    )
    id = lab.submit("echo $RMGR_HOST", hosts=["a", "b"])
    post.moves()
    eventually(lambda: "post-execution" in lab.why(id)["summary"])
    lab.rmgr("lock", "b")
    post.moves()
    post.finish()
    assert (lab.wait(id)["state"], lab.output(id)) == ("done", "b\n")

    hopeless = lab.wait(lab.submit("true", hosts=["a"]))
    assert (hopeless["end_reason"], "pre_command" in hopeless["reasons"][0]["text"]) == ("cannot_start", True)


def test_evict_moves_a_rerunnable_job_and_an_urgent_one_passes_the_lock(lab):
    lab.start(hosts=("a", "b"))
    lab.rmgr("close", "b")
    moved = lab.submit("echo $RMGR_ATTEMPT $RMGR_HOST; test $RMGR_HOST = b || sleep 100", rerunnable=True)
    stays = lab.submit("sleep 100")
    eventually(
        lambda: (
            lab.job(stays)["state"] == "running"
            and lab.job(moved)["state"] == "running"
            and lab.output(moved)
        )
    )
    lab.rmgr("open", "b")
    lab.rmgr("lock", "a", "--evict")
    assert (lab.wait(moved)["state"], lab.job(stays)["state"]) == ("done", "suspended")
    assert [line for line in lab.output(moved).splitlines() if line[0].isdigit()] == ["1 a", "2 b"]

    urgent = lab.submit("true", hosts=["a"])
    assert lab.codes(urgent) == ["host_lock"]
    lab.rmgr("start", urgent, "--urgent")
    assert lab.wait(urgent)["state"] == "done"


def hpm(lab):
    """The shipped example, on a file of the test's own for each host."""
    own = f"{lab.root}/$RMGR_HOST"
    script = f"HPM_SETTING={own}.setting HPM_SAVED={own}.saved {ROOT}/deploy/examples/hpm-mode"
    text = (ROOT / "deploy/examples/hpm.toml").read_text()
    return text.replace("/usr/local/libexec/rmgr/hpm-mode", f"echo switched >>{lab.root}/switches; {script}")


def mode_of(lab, host="a"):
    return next(mode for mode in lab.json("mode", "list") if mode["host"] == host)


def test_a_mode_is_entered_once_survives_restarts_and_is_left_after_its_last_job(lab):
    setting = lab.root / "a.setting"
    setting.write_text("2\n")
    lab.start(hpm(lab))
    counter = Counter(lab)
    first = lab.submit(f"cat {setting}; {counter.loop}", mode="hpm")
    counter.moves()
    for daemon in (lab.master, lab.agents["a"]):
        daemon.kill()
        daemon.start()
    assert lab.rmgr("run", "--mode", "hpm", "--", "cat", setting).stdout == lab.output(first) == "0\n"
    assert (mode_of(lab)["state"], (lab.root / "switches").read_text()) == ("on", "switched\n")
    counter.finish()
    eventually(lambda: mode_of(lab)["state"] == "off")
    assert setting.read_text() == "2\n"

    revoked = lab.submit("sleep 100", mode="hpm")
    lab.until(revoked, "running")
    lab.rmgr("mode", "revoke", "a", "hpm")
    assert (lab.wait(revoked)["end_reason"], setting.read_text()) == ("mode_revoked", "2\n")


def test_a_mode_that_fails_says_why_and_the_job_tries_another_host(lab):
    lab.start(hpm(lab))
    id = lab.submit("true", mode="hpm")
    eventually(lambda: "a.setting: No such file" in lab.rmgr("why", id).stdout)
    assert "a.setting: No such file" in lab.master.log
    (lab.root / "b.setting").write_text("2\n")
    lab.add_agent("b")
    assert (lab.wait(id)["hosts"][0]["name"], lab.job(id)["attempt"]) == ("b", 1)
