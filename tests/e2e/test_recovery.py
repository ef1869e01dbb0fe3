"""Hosts that cannot start a job, pipelines that are repeated, and owners who evict, with real daemons."""

import shutil

import pytest

from tests.e2e.lab import Counter, Refused, eventually, missing, require_root


def hide(directory):
    """A prefix that starts an agent on which the directory's contents are not mounted."""
    require_root()
    if not shutil.which("unshare"):
        missing("unshare")
    return ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {directory} && exec "$@"', "sh"]


@pytest.fixture
def half_mounted(lab):
    """Host `bad` lacks the directory that this returns."""
    lab.start('[hosts."*"]\nslots = 2\n', hosts=["good"])
    (data := lab.work / "mount" / "data").mkdir(parents=True)
    lab.add_agent("bad", prefix=hide(data.parent))
    return data


def test_an_array_avoids_the_host_that_lacks_its_directory(lab, half_mounted):
    (half_mounted / "1.out").write_text("from an earlier run\n")
    array = lab.submit("echo $RMGR_HOST", cwd=str(half_mounted), array="1-40", stdout="%a.out")
    assert lab.wait(array)["counts"]["done"] == 40
    assert {path.read_text() for path in half_mounted.iterdir()} == {"good\n"}
    tries = lab.api("GET", f"/v1/attempts?job={array}")["items"]
    assert [each["end_reason"] for each in tries if "bad" in each["hosts"]] == ["cannot_start"] * 2
    assert lab.host("bad")["status"] == "ok"


def test_a_job_waits_for_a_host_that_can_start_it_and_fails_at_once_if_none_can(lab, half_mounted):
    lab.rmgr("lock", "good")
    waits = lab.submit("true", cwd=str(half_mounted))
    fails = lab.submit("", command=["no-such-program"], cwd=str(half_mounted))
    assert lab.wait(fails)["end_reason"] == "cannot_start"
    why = lab.rmgr("why", fails).stdout
    assert f"on bad, cannot enter the directory {half_mounted}: No such file" in why
    assert "on good, cannot run no-such-program: no such command" in why
    assert "could not start on bad: cannot enter the directory" in lab.rmgr("why", waits).stdout
    lab.rmgr("unlock", "good")
    assert lab.wait(waits)["state"] == "done"


def test_rmgr_run_follows_its_job_to_the_host_that_can_start_it(lab, half_mounted):
    lab.rmgr("close", "good")
    run = lab.spawn("run", "--cwd", half_mounted, "--", "cat", stdin=-1, stdout=-1, stderr=-1, text=True)
    eventually(lambda: lab.api("GET", "/v1/attempts")["items"])
    lab.rmgr("open", "good")
    out, said = run.communicate("typed\n", timeout=60)
    assert (out, run.returncode) == ("typed\n", 0) and "an earlier one" not in said


def step(name, needs=None):
    test = f"test -e {needs} && " if needs else ""
    return f"{test}echo {name}$RMGR_ARRAY_INDEX >>order"


def test_requeue_of_two_steps_keeps_their_order_whichever_is_named_first(lab):
    lab.start()
    first = lab.submit(step("a", needs="fixed"))
    second = lab.submit(step("b"), depend=f"done({first})")
    assert lab.wait(second)["end_reason"] == "dependency_never"
    assert f"rmgr requeue --failed {first}" in lab.rmgr("requeue", second, status=1).stderr
    assert f"stay cancelled by their dependency: {second}" in lab.rmgr("requeue", first).stderr
    lab.wait(first)
    (lab.work / "fixed").touch()
    lab.rmgr("requeue", second, first)
    assert lab.wait(second)["state"] == "done"
    assert (lab.work / "order").read_text().split() == ["a", "b"]


def test_one_command_repeats_all_that_failed_in_a_pipeline_of_arrays(lab):
    lab.start()
    for name in ("a1", "a3", "b1", "b2"):
        (lab.work / name).touch()
    head = lab.submit(step("head"))
    first = lab.submit(step("a", needs="a$RMGR_ARRAY_INDEX"), array="1-3", depend=f"done({head})")
    second = lab.submit(step("b", needs="b$RMGR_ARRAY_INDEX"), array="1-3", depend=f"done({first}[*])")
    last = lab.submit(step("last"), depend=f"done({second})")
    assert lab.wait(last)["state"] == "cancelled" and lab.wait(first)["state"] == "failed"
    (lab.work / "a2").touch(), (lab.work / "b3").touch(), (lab.work / "order").write_text("")

    assert [job["id"] for job in lab.json("requeue", "--failed", head)] == [first, second, last]
    assert lab.wait(last)["state"] == "done"
    order = (lab.work / "order").read_text().split()
    assert sorted(order) == ["a2", "b2", "b3", "last"]
    assert order.index("a2") < order.index("b2") and order[-1] == "last"
    assert "nothing of job 2 is repeated" in lab.rmgr("requeue", "--failed", first, status=1).stderr


def test_a_requeue_that_repeats_nothing_is_refused_and_one_that_is_sent_twice_runs_once(lab):
    lab.start()
    with pytest.raises(Refused, match="it is pending already"):
        lab.api("POST", f"/v1/jobs/{lab.submit('true', hold=True)}/requeue")
    lab.wait(job := lab.submit(step("a")))
    for _ in range(2):
        lab.api("POST", "/v1/jobs/-/requeue", {"jobs": [job]}, headers={"Idempotency-Key": "once"})
        lab.wait(job)
    assert (lab.work / "order").read_text().split() == ["a", "a"]


@pytest.mark.parametrize("other_has_ended", [False, True])
def test_a_name_in_a_dependency_counts_a_namesake_that_has_just_failed(lab, other_has_ended):
    lab.start()
    counter = Counter(lab)
    failed, other = lab.submit("exit 1", name="prep", hold=True), lab.submit(counter.loop, name="prep")
    lab.rmgr("release", failed)
    lab.wait(failed)
    if other_has_ended:
        counter.finish()
        lab.wait(other)
    dependent = lab.wait(lab.submit("true", depend="done(prep)"))
    assert f"since job {failed} has" in dependent["reasons"][0]["text"]


def test_logs_are_those_of_the_name_that_the_job_started_with(lab):
    lab.start()
    lab.wait(lab.submit("echo theirs", name="other", stdout="%x.out"))
    counter = Counter(lab)
    job = lab.submit(f"echo mine; {counter.loop}", name="first", stdout="%x.out")
    counter.moves()
    assert "is changed (name), and is running on a" in lab.rmgr("modify", job, "--name", "other").stdout
    assert lab.rmgr("logs", job).stdout == "mine\n"
    assert "is running on a: it has run for" in lab.why(job)["summary"]


def test_lock_with_evict_waits_for_the_grace_and_shows_the_job_running_meanwhile(lab):
    lab.start('[queues.normal]\nkill_grace = "10m"\n')
    counter = Counter(lab)
    job = lab.submit(f"trap '' TERM; {counter.loop}", rerunnable=True)
    counter.moves()
    lab.rmgr("lock", "a")
    evicting = lab.spawn("lock", "a", "--evict")
    assert "it runs on a until it exits, for at most 10m" in lab.until(job, "running")["reasons"][0]["text"]
    assert counter.moves() and evicting.poll() is None
    assert lab.api("POST", "/v1/hosts/-/lock?wait=0", {"hosts": "a"})["unconfirmed"] == ["a"]
    counter.finish()
    assert evicting.wait(60) == 0 and lab.job(job)["state"] == "pending"


def test_a_parallel_job_keeps_off_a_host_on_which_its_tasks_could_not_start(lab, half_mounted):
    lab.add_agent("spare")
    wide = {"pe": "mpi", "slots": 4, "hosts": ["good", "bad", "spare"], "env": {"PATH": lab.env["PATH"]}}
    job = lab.wait(lab.submit("rmgr launch -- true", cwd=str(half_mounted), **wide))
    assert (job["state"], [host["name"] for host in job["hosts"]]) == ("done", ["good", "spare"])
