"""What holds while the agent is dead, and when the keeper is killed."""

import base64
import os
import random
import signal
import threading

import psutil
import pytest

from tests.e2e.lab import Counter, eventually, is_alive
from tests.e2e.test_starts import leased

WRITE_PID = "echo $$ >pid.new; mv pid.new pid"


def pid_of_job(lab):
    eventually((lab.work / "pid").exists)
    return int((lab.work / "pid").read_text())


def kill_keeper(agent):
    keeper = agent.keeper_pid()
    os.kill(keeper, signal.SIGKILL)
    eventually(lambda: not is_alive(keeper) and agent.keeper_pid())


def has_been_told(lab, id, text):
    journal = lab.agents["a"].directory / "spool" / f"{id}-1"
    eventually(lambda: text in journal.read_text().rpartition('"event":"deadline"')[2].partition("\n")[0])


@pytest.mark.parametrize(
    ("cgroup", "trouble"),
    [("signals", "dead"), ("signals", "hung"), ("cgroup", "dead, and the keeper killed")],
    indirect=["cgroup"],
)
def test_a_time_limit_is_enforced_with_no_agent(lab, cgroup, trouble):
    lab.start('[queues.normal]\nkill_grace = "300ms"', cgroup=cgroup, inactivity_limit=100)
    agent, id = (
        lab.agents["a"],
        lab.submit(f"trap 'echo TERM >>got' TERM; {WRITE_PID}; {Counter(lab).loop}", time=2),
    )
    pid = pid_of_job(lab)
    agent.signal(signal.SIGSTOP) if trouble == "hung" else agent.kill()
    if "keeper" in trouble:
        kill_keeper(agent)
    eventually(lambda: not is_alive(pid))
    agent.signal(signal.SIGCONT) if trouble == "hung" else agent.start()
    job = lab.wait(id)
    assert (job["state"], job["end_reason"], job["signal"]) == ("failed", "time_limit", 9)
    assert job["run_seconds"] >= 2.2 and (lab.work / "got").read_text() == "TERM\n"


def test_with_no_agent_a_limit_follows_its_changes_and_stands_still_with_its_job(lab):
    lab.start("[hosts.a]\nslots = 3")
    counters = [Counter(lab, name) for name in ("raised", "suspended")]
    raised, suspended = (lab.submit(counter.loop, time=3) for counter in counters)
    lowered = lab.submit(f"{WRITE_PID}; exec sleep 100", time=100)
    pid = pid_of_job(lab)
    assert all(counter.moves() for counter in counters)
    lab.api("POST", f"/v1/jobs/{suspended}/suspend?wait=30")
    lab.api("PATCH", f"/v1/jobs/{raised}", {"time": 100})
    lab.api("PATCH", f"/v1/jobs/{lowered}", {"time": 3.5})
    for id, text in ((suspended, "null"), (raised, '"limit":100'), (lowered, '"limit":3.5')):
        has_been_told(lab, id, text)
    lab.agents["a"].kill()
    eventually(lambda: not is_alive(pid))
    assert counters[0].moves()
    lab.agents["a"].start()
    assert lab.wait(lowered)["end_reason"] == "time_limit"
    lab.until(suspended, "suspended")


def test_a_time_limit_ends_the_tasks_on_another_host_that_has_no_agent(lab):
    lab.start("[hosts.a]\nslots = 1\n[hosts.b]\nslots = 1", hosts=("a", "b"))
    shell = f"rmgr exec b '{WRITE_PID}; exec sleep 100' & sleep 100"
    id = lab.submit(shell, pe="mpi", slots=2, hosts=["a", "b"], time=3, env=lab.env)
    pid = pid_of_job(lab)
    lab.agents["b"].kill()
    eventually(lambda: not is_alive(pid))
    lab.agents["b"].start()
    assert lab.wait(id)["end_reason"] == "time_limit"


def test_a_lease_runs_out_when_the_keeper_is_killed_with_no_agent(lab):
    lab.start('[queues.normal]\norphan_after = "4s"', inactivity_limit=10)
    lab.submit(f"{WRITE_PID}; exec sleep 100", rerunnable=True)
    pid = pid_of_job(lab)
    lab.agents["a"].kill()
    kill_keeper(lab.agents["a"])
    eventually(lambda: not is_alive(pid))


def test_a_kill_that_was_under_way_is_finished_with_no_agent_and_spares_the_post_command(lab):
    post = Counter(lab, "post")
    lab.start(f"[queues.normal]\nkill_grace = \"1s\"\npost_command = '{post.loop}'")
    id = lab.submit(f"trap 'touch got' TERM; {WRITE_PID}; {Counter(lab).loop}")
    pid = pid_of_job(lab)
    lab.api("POST", f"/v1/jobs/{id}/kill?wait=0")
    has_been_told(lab, id, '"at"')
    lab.agents["a"].kill()
    eventually(lambda: not is_alive(pid))
    lab.agents["a"].start()
    post.moves()
    lab.agents["a"].kill()
    lab.wait_for_ticks(10)
    post.moves()
    post.finish()
    lab.agents["a"].start()
    assert (lab.wait(id)["state"], lab.job(id)["signal"]) == ("cancelled", 9)


def test_a_status_is_kept_when_the_keeper_is_killed_twice_with_no_agent(lab):
    lab.start()
    counter, agent = Counter(lab), lab.agents["a"]
    id = lab.submit(f"{WRITE_PID}; {counter.loop}; exit 7")
    pid = pid_of_job(lab)
    agent.kill()
    kill_keeper(agent)
    kill_keeper(agent)
    counter.finish()
    eventually(lambda: not psutil.pid_exists(pid))
    agent.start()
    assert lab.wait(id)["exit_code"] == 7


@pytest.mark.parametrize("supervisor_too", [False, True])
def test_launch_gets_its_ranks_statuses_from_a_host_whose_keeper_was_killed(lab, supervisor_too):
    lab.start("[hosts.a]\nslots = 1\n[hosts.b]\nslots = 1", hosts=("a", "b"))
    (lab.work / "rank.sh").write_text(
        "touch up$RMGR_RANK; until [ -e go ]; do sleep 0.05; done; echo rank; exit $((RMGR_RANK * 3))"
    )
    id = lab.submit("rmgr launch -- sh rank.sh", pe="mpi", slots=2, hosts=["a", "b"], env=lab.env)
    eventually(lambda: len(list(lab.work.glob("up?"))) == 2)
    if supervisor_too:
        psutil.Process(lab.agents["b"].keeper_pid()).parent().kill()
    kill_keeper(lab.agents["b"])
    (lab.work / "go").touch()
    job = lab.wait(id)
    assert lab.output(id).count("rank\n") == 2
    assert (job["exit_code"], "status lost" in lab.output(id)) == (3, False)


def test_a_command_that_fails_to_start_after_its_keeper_has_died_has_no_exit_code(lab):
    lab.start()
    program = lab.work / "program"
    program.write_text("#!/no/such/shell\n")
    program.chmod(0o755)
    with leased(program) as is_wanted:
        id = lab.submit("", command=[str(program)])
        eventually(is_wanted)
        kill_keeper(lab.agents["a"])
    job = lab.wait(id)
    assert (job["end_reason"], job["exit_code"]) == ("cannot_start", None)


def test_a_piece_of_a_stream_is_neither_lost_nor_repeated_by_an_agents_restart(lab):
    lab.start()
    id, agent = (
        lab.submit("echo first; until [ -e go ]; do sleep 0.05; done; cat >input", attach=True),
        lab.agents["a"],
    )
    lab.until(id, "running")
    main, piece = f"/v1/jobs/{id}/tasks/main", os.urandom(200_000)
    for number in range(3):
        output = lab.api("GET", f"{main}/output?after=0&wait=30")
        assert (base64.b64decode(output["stdout"]), output["stderr"]) == (b"first\n", "")
        assert lab.api("POST", f"{main}/input", {"sequence": 1, "data": base64.b64encode(piece).decode()})[
            "taken"
        ]
        if number == 1:
            kill_keeper(agent)
            # It has the streams by the time that it has run another job.
            lab.wait(lab.submit("true"))
        agent.kill()
        agent.start()
    (lab.work / "go").touch()
    lab.api("POST", f"{main}/input?wait=30", {"sequence": 2, "eof": True})
    lab.wait(id)
    assert (lab.work / "input").read_bytes() == piece


def test_a_job_that_writes_to_files_costs_the_keeper_only_its_journal(lab):
    lab.start()
    keeper = psutil.Process(lab.agents["a"].keeper_pid())
    before = keeper.num_fds()
    lab.until(lab.submit("sleep 100"), "running")
    assert keeper.num_fds() == before + 1


def test_the_output_of_a_job_that_has_ended_outlives_the_agent(lab):
    lab.start()
    id, agent = lab.submit("echo last words", attach=True), lab.agents["a"]
    lab.wait(id)
    # The master has let the agent forget the first by the time that the second has run.
    lab.wait(lab.submit("true"))
    agent.kill()
    agent.start()
    output = lab.api("GET", f"/v1/jobs/{id}/tasks/main/output?after=0&wait=30")
    assert (base64.b64decode(output["stdout"]), output["exit_code"]) == (b"last words\n", 0)
    lab.api("GET", f"/v1/jobs/{id}/tasks/main/output?after=1")
    eventually(lambda: not os.listdir(agent.directory / "spool"))


@pytest.mark.parametrize("pty", [False, True])
def test_streams_are_whole_wherever_the_agent_is_killed(lab, pty):
    lab.start()
    shell = "stty raw -echo; echo up; exec cat" if pty else "echo up; exec cat"
    run = lab.spawn(
        "run", *(["--pty"] if pty else []), "--", "sh", "-c", shell, stdin=-1, stdout=-1, bufsize=0
    )
    assert run.stdout.readline() == b"up\n"
    sent, received, stop = bytearray(), bytearray(), threading.Event()

    def send():
        while not stop.is_set():
            sent.extend(piece := os.urandom(2000).hex().encode())
            run.stdin.write(piece)

    def receive():
        while piece := run.stdout.read(2**16):
            received.extend(piece)

    threads = [threading.Thread(target=work, daemon=True) for work in (send, receive)]
    try:
        for thread in threads:
            thread.start()
        for _ in range(4):
            flowed = len(received) + random.randrange(1, 200_000)
            eventually(lambda: len(received) > flowed)  # noqa: B023
            lab.agents["a"].kill()
            lab.agents["a"].start()
        stop.set()
        threads[0].join(60)
        eventually(lambda: len(received) >= len(sent), lambda: (len(received), len(sent)))
        assert received == sent
    finally:
        run.kill()
        run.wait()
