"""Parallel environments, launch, exec and run --pty through real agents."""

import fcntl
import hashlib
import os
import pty
import select
import signal
import struct
import subprocess
import termios

from tests.e2e.lab import Counter, eventually, is_alive

HOSTS = ("a", "b", "c")
SLOTS = "[hosts.a]\nslots = 2\n[hosts.b]\nslots = 2\n[hosts.c]\nslots = 1\n"
WHERE = "sh -c 'echo $RMGR_RANK/$RMGR_SIZE $RMGR_HOST'"


def inside(lab, shell, *options, status=0, input=""):
    options = options or ("--pe", "mpi", "-n", "5", "--hosts", "a,b,c")
    return lab.rmgr("run", *options, "--", "sh", "-c", shell, status=status, input=input)


def hosts_by_rank(done):
    return "".join(line.split()[1] for line in sorted(done.stdout.splitlines()))


def test_launch_maps_by_slot_and_by_node(lab):
    lab.start(SLOTS, HOSTS)
    assert hosts_by_rank(inside(lab, f"rmgr launch -- {WHERE}")) == "aabbc"
    assert hosts_by_rank(inside(lab, f"rmgr launch --map-by node -- {WHERE}")) == "abcab"
    assert "--oversubscribe" in inside(lab, f"rmgr launch -n 6 -- {WHERE}", status=1).stderr
    (lab.work / "hostfile").write_bytes(b"c slots=1 max_slots=1\r\na slots=1 max_slots=3 # mine\r\n")
    listed = ("--pe", "mpi", "-n", "2-", "--hostfile", "hostfile")
    assert hosts_by_rank(inside(lab, f"rmgr launch -n 4 --oversubscribe -- {WHERE}", *listed)) == "caaa"
    inside(lab, f"rmgr launch -n 5 --oversubscribe -- {WHERE}", *listed, status=1)
    inside(lab, "rmgr launch -- sh -c 'test $RMGR_RANK != 3 || exit 9'", status=9)
    assert [pe["slots"]["used"] for pe in lab.json("pes")] == [0, 0]


def test_launch_numbers_the_hosts_and_the_tasks_on_each(lab):
    lab.start(SLOTS, HOSTS)
    (lab.work / "where").write_text(
        "echo $RMGR_RANK $RMGR_HOST $RMGR_LOCAL_RANK $RMGR_HOST_RANK/$RMGR_HOST_COUNT $RMGR_FIRST_HOST"
    )
    sent = ("--pe", "mpi", "-n", "5", "--hosts", "b,a,c", "--send", "where")
    each = inside(lab, "rmgr launch --per-host -- sh where", *sent).stdout
    assert sorted(each.splitlines()) == ["0 b 0 0/3 b", "1 a 0 1/3 b", "2 c 0 2/3 b"]
    some = inside(lab, "rmgr launch -n 3 -- sh where").stdout
    assert sorted(some.splitlines()) == ["0 a 0 0/2 a", "1 a 1 0/2 a", "2 b 0 1/2 a"]
    assert "takes no -n" in inside(lab, "rmgr launch --per-host -n 2 -- true", status=2).stderr


def test_a_jobs_port_is_the_same_on_its_hosts_and_after_restarts(lab):
    lab.start(SLOTS, HOSTS)
    counter, ports = Counter(lab), "rmgr launch --per-host -- sh -c 'echo $RMGR_PORT'"
    id = lab.submit(f"{ports}; {counter.loop}; {ports}", pe="mpi", slots=5, env=lab.env | {"RMGR_PORT": "1"})
    counter.moves()
    for daemon in (lab.master, lab.agents["b"]):
        daemon.kill()
        daemon.start()
    port = lab.until(id, "running")["port"]
    counter.finish()
    assert lab.wait(id)["state"] == "done"
    assert lab.output(id).split() == [str(port)] * 6


def test_a_lone_task_of_launch_gets_no_line_end_added_and_ends_with_its_reader(lab):
    lab.start(SLOTS, HOSTS)
    assert inside(lab, "rmgr launch -n 1 -- printf abc").stdout == "abc"
    assert inside(lab, "rmgr launch -n 2 -- printf abc").stdout == "abc\nabc\n"
    task = 'trap "" PIPE; trap "touch warned" TERM; echo $$ >pid; while :; do echo y; done'
    deaf = f"rmgr launch -n 1 -- sh -c '{task}'"
    gone = "while kill -0 $(cat pid) 2>/dev/null; do sleep 0.05; done"
    assert inside(lab, f"{deaf} | head -1; {gone}").stdout == "y\n" and not (lab.work / "warned").exists()


def test_exec_streams_both_ways_and_a_slow_reader_holds_the_task_back(lab):
    lab.start(SLOTS, HOSTS)
    data = os.urandom(5 * 2**20)
    (lab.work / "data").write_bytes(data)
    assert (
        inside(lab, "rmgr exec c cat <data | sha256sum").stdout.split()[0] == hashlib.sha256(data).hexdigest()
    )
    done = inside(lab, "rmgr exec b 'X=1;' echo '$X' '$RMGR_HOST' '>&2;' exit 6", status=6)
    assert (done.stdout, done.stderr) == ("", "1 b\n")

    written = Counter(lab)
    writer = f"while :; do head -c 65536 /dev/zero; echo >>{written.path}; done"
    lab.submit(f"rmgr exec c '{writer}' | sleep 100", pe="mpi", slots=5, hosts=list(HOSTS), env=lab.env)
    eventually(lambda: written.count() and written.stands_still())
    # 1 MiB in the task's pipe, and a piece of up to 2 MiB being written.
    assert written.count() < 3 * 16 + 4


def test_remote_tasks_are_frozen_limited_accounted_and_killed_with_the_job(lab, cgroup):
    lab.start(
        SLOTS + '[pes.each]\nallocation_rule = "round_robin"\naccounting_summary = false',
        HOSTS,
        cgroup=cgroup,
    )
    counter = Counter(lab)
    options = {"pe": "each", "slots": 3, "hosts": list(HOSTS), "env": lab.env}
    id = lab.submit(f"rmgr exec b true; rmgr exec c 'echo $$ >pid; {counter.loop}'", **options)
    counter.moves()
    lab.rmgr("lock", "b")
    assert counter.stands_still()
    lab.rmgr("unlock", "b")
    counter.moves()
    for daemon in (lab.agents["c"], lab.agents["a"], lab.master):
        daemon.kill()
        daemon.start()
    counter.moves()
    lab.rmgr("kill", id)
    assert lab.wait(id)["state"] == "cancelled"
    assert not is_alive(int((lab.work / "pid").read_text()))
    records = lab.api("GET", f"/v1/attempts?job={id}")["items"]
    assert sorted(("".join(record["hosts"]), bool(record["task"])) for record in records) == [
        ("abc", False),
        ("b", True),
        ("c", True),
    ]

    greedy = 'rmgr exec c "python -c \\"import time; held = b\'x\' * 200 * 2**20; time.sleep(100)\\""'
    job = lab.wait(lab.submit(greedy, mem_per_slot=100 * 2**20, **options))
    assert (job["end_reason"], job["reasons"][0]["host"]) == ("memory_limit", "c")


def test_start_and_stop_commands_get_their_values_as_single_arguments(lab):
    (lab.work / "note").write_text('#!/bin/sh\nprintf "[%s]" "$1" "$2" "$3" "$4"; cut -d" " -f1,2 "$5"\n')
    (lab.work / "note").chmod(0o755)
    commands = "".join(
        f'{step}_command = "{lab.work}/note {step} $job_name $pe $pe_slots $pe_hostfile"\n'
        for step in ("start", "stop")
    )
    lab.start(f"{SLOTS}[pes.pairs]\nallocation_rule = 2\n{commands}", HOSTS)
    name = "two words; touch pwned $(touch pwned)"
    id = lab.submit("echo main", name=name, pe="pa*", slots=3, max_slots=9_999_999, hosts=list(HOSTS))
    assert lab.wait(id)["state"] == "done"
    assert lab.output(id) == f"[start][{name}][pairs][4]a 2\nb 2\nmain\n[stop][{name}][pairs][4]a 2\nb 2\n"
    assert not (lab.work / "pwned").exists()


def test_control_slaves_job_is_first_task_and_order_hosts_have_their_effects(lab):
    (lab.root / "site_hooks.py").write_text(
        "def backwards(job, hosts):\n    return sorted((h['name'] for h in hosts), reverse=True)\n"
    )
    lab.env["PYTHONPATH"] = str(lab.root)
    config = """
        [pes.loose]
        allocation_rule = "fill_up"
        control_slaves = false
        [pes.first]
        allocation_rule = "fill_up"
        order_hosts = "site_hooks:backwards"
    """
    lab.start(SLOTS + config, HOSTS)
    assert "control_slaves" in inside(lab, "rmgr exec $RMGR_HOST true", "--pe", "loose", status=1).stderr
    done = inside(
        lab, "cat $RMGR_HOSTFILE; rmgr exec b true && rmgr exec c true", "--pe", "first", "-n", "2", status=1
    )
    assert (done.stdout, "0 tasks" in done.stderr) == ("c slots=1\nb slots=1\n", True)


def test_losing_one_host_ends_or_requeues_the_whole_job(lab):
    lab.start(SLOTS, HOSTS, inactivity_limit=10)
    shell = "echo $$ >>pids; test $RMGR_ATTEMPT = 2 || sleep 100"
    plain = lab.submit(shell, pe="mpi", slots=2, slots_per_host=1, hosts=["a", "b"])
    again = lab.submit(shell, pe="mpi", slots=2, slots_per_host=1, hosts=["a", "b", "c"], rerunnable=True)
    eventually(lambda: (lab.work / "pids").exists() and len((lab.work / "pids").read_text().split()) == 2)
    lab.agents["b"].kill()
    lab.until(plain, "unknown")
    assert "b is unavail" in lab.rmgr("submit", "--hosts", "b", "--", "true", status=1).stderr
    lab.rmgr("host", "remove", "b")
    assert (lab.wait(plain)["end_reason"], lab.wait(again)["state"]) == ("host_lost", "done")
    assert not any(is_alive(int(pid)) for pid in (lab.work / "pids").read_text().split())


def test_run_passes_ctrl_c_on(lab):
    lab.start()
    run = lab.spawn(
        "run",
        "--",
        "sh",
        "-c",
        "trap 'echo caught; exit 3' INT; echo up; while :; do sleep 0.1; done",
        stdout=-1,
        text=True,
    )
    assert run.stdout.readline() == "up\n"
    run.send_signal(signal.SIGINT)
    assert (run.stdout.read(), run.wait(60)) == ("caught\n", 3)


def test_run_pty_is_an_interactive_shell_with_its_size_and_signals(lab):
    lab.start()
    ours, theirs = pty.openpty()
    seen = bytearray()

    def resize(rows, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def answers(keys, expected):
        def appeared():
            while select.select([ours], [], [], 0)[0]:
                seen.extend(os.read(ours, 4096))
            return expected in seen

        os.write(ours, keys)
        eventually(appeared, lambda: seen)

    resize(30, 100)
    options = {"stdin": theirs, "stdout": theirs, "stderr": subprocess.STDOUT, "start_new_session": True}
    take_terminal = {"preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    run = lab.spawn("run", "--pty", "--", "bash", "--norc", env={"PS1": "ready>"}, **options, **take_terminal)
    try:
        answers(b"", b"ready>")
        answers(b"stty size\n", b"30 100")
        resize(40, 120)
        answers(b"until stty size | grep '^4'; do sleep 0.1; done\n", b"40 120")
        answers(b"sh -c 'echo a$((1))sleep; exec sleep 100'\n", b"a1sleep")
        answers(b"\x03", b"^C")
        answers(b"echo status $?\n", b"status 130")
        os.write(ours, b"exit 5\n")
        assert run.wait(60) == 5
        assert termios.tcgetattr(theirs)[3] & termios.ECHO
    finally:
        os.close(ours)
        os.close(theirs)
