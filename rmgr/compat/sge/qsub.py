"""Grid Engine's qsub."""

from __future__ import annotations

import os
import re

from rmgr.compat import programs, values
from rmgr.compat.invocation import Invocation
from rmgr.compat.listing import elements, find_job, search, shell_status
from rmgr.compat.login import as_login_command, as_login_script, interpreter_of, with_shell
from rmgr.compat.options import Grammar, split_list
from rmgr.compat.script import script_options
from rmgr.compat.sending import send
from rmgr.compat.sge import ARCH
from rmgr.compat.submission import Submission, absolute, in_directory
from rmgr.frontend.output import say
from rmgr.frontend.script import check_command, check_directives, read_script, with_own_interpreter
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.limits import OPEN_SLOTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json
    from rmgr.compat.options import Given

_NOTED = {
    "-A": "account",
    "-P": "project",
    "-M": "mail_user",
    "-R": "reservation",
    "-ac": "context",
    "-sc": "context",
    "-js": "job_share",
    "-w": "validation",
}
_MAIL_LETTERS = {"b": "start", "e": "end", "a": "fail", "s": "suspend", "n": ""}
GRAMMAR = Grammar(
    "-cwd -V -terse -notify -h -hard -soft",
    "-N -q -l -t -tc -hold_jid -hold_jid_ad -wd -o -e -i -j -v -S -a -p -r -b -shell -sync -now -ar -m "
    + " ".join(_NOTED),
    pairs="-pe",
    refused={
        "-jc": "there are no job classes",
        "-binding": "a queue with bind = true gives each slot a CPU",
        "-c -ckpt": "there are no checkpoints",
        "-dl": "there are no deadlines; limit the run time with -l h_rt",
        "-masterq -masterl": "a job has one queue, and one request for all its hosts",
        "-jsv": "there are no submission hooks",
        "-@ -C -clear": "options come only from the command line and from #$ lines",
        "-pty": "use rmgr run --pty",
    },
)
# Grid Engine's usual login_shells.
_LOGIN_SHELLS = ("sh", "bash", "ksh", "csh", "tcsh")
_USR1, _USR2 = 10, 12
_MEMORY_LIMITS = ("h_vmem", "h_rss", "h_data", "m_mem_free", "mem")
_MEMORY_BOOKINGS = ("mem_free", "mf", "virtual_free", "vf")
_HOST_SIZES = {
    **dict.fromkeys(_MEMORY_BOOKINGS, "mem"),
    **dict.fromkeys(("mem_total", "mt"), "physmem"),
    **dict.fromkeys(("swap_free", "sf"), "swp"),
}
_PATH_PATTERNS = {
    spelling: pattern
    for name, pattern in (
        ("JOB_ID", "%A"),
        ("TASK_ID", "%a"),
        ("JOB_NAME", "%x"),
        ("USER", "%u"),
        ("HOSTNAME", "%h"),
        ("SGE_TASK_ID", "%a"),
    )
    for spelling in (f"${name}", f"${{{name}}}")
}
_PATTERNS = {
    "JOB_ID": "%A",
    **dict.fromkeys(("JOB_NAME", "REQUEST", "REQNAME"), "%x"),
    "QUEUE": "%q",
    "HOSTNAME": "%h",
    "NSLOTS": "%n",
    **dict.fromkeys(("NHOSTS", "NQUEUES"), "%{host_count}"),
}
_TASK_VARIABLES = ("SGE_TASK_ID", "SGE_TASK_FIRST", "SGE_TASK_LAST", "SGE_TASK_STEPSIZE")


def _size(text: str) -> int:
    """A small letter is a power of 1000 here."""
    if match := re.fullmatch(f"({values.NUMBER})([kmgt])", text):
        return round(float(match[1]) * {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}[match[2]])
    return values.size(text)


def _path(text: str) -> str:
    if re.match(r"[\w.-]+:", text) and ("," in text or text.partition(":")[2].startswith("/")):
        raise invalid(f"{quoted(text)} cannot be honoured: a path is the same on every host")
    return values.path_pattern(text.removeprefix(":"), _PATH_PATTERNS)


class SgeSubmission(Submission):
    # Parsl allows Grid Engine 60 s.
    parsl_seconds = 50.0

    def __init__(self, given: Given) -> None:
        super().__init__()
        self.options = dict(given)
        self.switched = dict.fromkeys(("-j", "-b", "-sync"), False) | {"-shell": True}
        self.tasks: range | None = None
        # Each job to wait for, and whether task by task.
        self.predecessors: dict[str, bool] = {}
        self._resources: dict[str, str] = {}
        self._soft = False
        self._booked_per_slot = 0
        self.take(given, self._read)
        self.take([(f"-l {name}", value) for name, value in self._resources.items()], self._resource)
        if self._booked_per_slot:
            self._book_memory()

    def _book_memory(self) -> None:
        draft, booked = self.draft, self._booked_per_slot
        limit = draft.mem_per_slot or 0
        if limit and draft.max_slots:
            # A limit apart from the booking is the whole job's, and a range has no size yet.
            draft.mem_per_slot = max(limit, booked)
        else:
            draft.mem_per_slot, draft.mem_limit = booked, limit * (draft.slots or 1)

    def _read(self, flag: str, value: str) -> None:
        draft = self.draft
        match flag:
            case "-soft" | "-hard":
                self._soft = flag == "-soft"
            case "-l" | "-q" if self._soft:
                self.note("soft", f"{self.notes.get('soft', '')} {flag} {value}".strip())
            case "-l":
                for item in re.split(r"[,\s]+", value.strip(", ")):
                    name, _, amount = item.partition("=")
                    self._resources[name] = amount
            case "-N":
                draft.name = value
            case "-ar":
                draft.reservation = value
            case "-q":
                self._queue(value)
            case "-pe":
                name, _, slots = value.rpartition(" ")
                least, dash, most = slots.partition("-")
                draft.pe, draft.slots, draft.max_slots = name, values.whole(least or "1"), None
                if dash:
                    draft.max_slots = values.whole(most) if most else OPEN_SLOTS
            case "-t":
                span = re.fullmatch("([0-9]{1,15})(?:-([0-9]{1,15})(?::([1-9][0-9]{0,8}))?)?", value)
                if not span or int(span[2] or span[1]) < int(span[1]):
                    raise values.not_a("a range like 1-100 or 1-100:2", value)
                self.tasks = range(int(span[1]), int(span[2] or span[1]) + 1, int(span[3] or 1))
            case "-tc":
                self.options[flag] = str(values.whole(value, 0))
            case "-hold_jid" | "-hold_jid_ad":
                self.predecessors |= dict.fromkeys(split_list(value), flag == "-hold_jid_ad")
            case "-cwd" | "-wd":
                draft.cwd = absolute(value)
            case "-o":
                draft.stdout = _path(value)
            case "-e":
                draft.stderr = _path(value)
            case "-i":
                draft.stdin = _path(value)
            case "-j" | "-b" | "-sync" | "-shell":
                self.switched[flag] = values.yes(value)
            case "-now" if values.yes(value):
                raise invalid("a job cannot be made to start at once or not at all")
            case "-w" if value in ("p", "v"):
                raise invalid("a job cannot be checked without being submitted")
            case "-S" if not re.fullmatch(r"/[^\s,]+", value):
                raise values.not_a("the absolute path of one shell", value)
            case "-V" | "-v" | "-a" | "-p" | "-r":
                self.read_posix_option(flag, value)
            case "-h":
                draft.hold = True
            case "-notify":
                draft.suspend_signal, draft.kill_signal = _USR1, _USR2
            case "-m":
                self.read_mail_letters(value, _MAIL_LETTERS)
            case "-ac":
                self.note("context", f"{self.notes.get('context', '')},{value}".lstrip(","))
            case _ if flag in _NOTED:
                self.note(_NOTED[flag], value)

    def _queue(self, text: str) -> None:
        places = [place.partition("@") for place in split_list(text)]
        self.queues = list(dict.fromkeys(queue or "*" for queue, _, _ in places))
        if not places or (len(self.queues) > 1 and len({hosts for _, _, hosts in places}) > 1):
            raise invalid(f"{quoted(text)} cannot be honoured: name queues, with the same hosts for each")
        if all(hosts for _, _, hosts in places):
            self.draft.hosts = list(dict.fromkeys(hosts for _, _, hosts in places))

    def _resource(self, option: str, value: str) -> None:
        name, draft = option.removeprefix("-l "), self.draft
        known = name.lower()
        if known == "h_rt":
            draft.time = None if value.lower() == "infinity" else values.clock(value) or None
        elif known in _MEMORY_LIMITS:
            if value.lower() != "infinity":
                draft.mem_per_slot = max(draft.mem_per_slot or 0, _size(value)) or None
        elif known in _HOST_SIZES:
            self.where.append(f"{_HOST_SIZES[known]} >= {_size(value)}B")
            if known in _MEMORY_BOOKINGS:
                self._booked_per_slot = max(self._booked_per_slot, _size(value))
        elif known in ("hostname", "h"):
            if re.search("[!&()]", value):
                raise invalid(f"{quoted(value)} cannot be honoured: list the hosts, with | between them")
            draft.hosts = value.split("|")
        elif known in ("qname", "q"):
            self._queue(value)
        elif known == "slots" and draft.pe is None:
            draft.slots = values.whole(value)
        elif known in ("gpu", "gpus", "ngpus"):
            draft.gpus = values.whole(value or "1", 0)
        elif known in ("exclusive", "excl"):
            draft.exclusive = value in ("", "1") or (value != "0" and values.yes(value))
        elif known in ("num_proc", "p"):
            self.where.append(f"ncpus == {values.whole(value)}")
        elif known in ("arch", "a"):
            machine = re.sub("^lx[0-9]*-", "", value).replace("amd64", "x86_64").replace("arm64", "aarch64")
            self.where.append(f"arch == {values.text_constant(machine)}")
        elif re.fullmatch("[hs]_(rt|cpu|core|data|fsize|rss|stack|vmem)", known):
            raise invalid("it cannot be honoured: only h_rt and memory (h_vmem, h_rss) are limited")
        elif known != "slots":
            self.wishes[name] = value

    def task_range(self) -> str:
        return f"{self.tasks.start}-{self.tasks.stop - 1}:{self.tasks.step}" if self.tasks else ""


def qsub(call: Invocation) -> int:
    try:
        job = _translate(call)
        submitted = send(call, job.request(call), job.queues)
    except Refusal as refusal:
        raise Refusal(refusal.code, f"Unable to run job: {refusal.message}") from None
    label = submitted["id"] + (f".{job.task_range()}" if job.tasks else "")
    kind = "job-array" if job.tasks else "job"
    sentence = f'Your {kind} {label} ("{submitted["name"]}") has been submitted'
    reply = label if "-terse" in job.options else sentence
    if job.switched["-sync"]:
        return _synchronize(call, submitted, reply)
    say(reply)
    return 0


def _translate(call: Invocation) -> SgeSubmission:
    given, words = GRAMMAR.read(call.words)
    words = words[1:] if words[:1] == ["--"] else words
    job = SgeSubmission(given)
    if job.switched["-b"]:
        if not words:
            raise invalid("-b y needs a command")
        shell, line = job.options.get("-S", "/bin/sh"), " ".join(words)
        check_command(line.strip().partition(" ")[0], job.draft.cwd or os.path.expanduser("~"))
        logs_in = os.path.basename(shell) in _LOGIN_SHELLS
        command = as_login_command(shell, line) if logs_in else [shell, "-c", line]
        job.draft.command = command if job.switched["-shell"] else words
        if job.switched["-shell"]:
            job.draft.programs = programs.of_line(shell, line, may_change_directory=True)
    else:
        path = words[0] if words else "-"
        script = read_script(path)
        check_directives(script, "#$")
        job = SgeSubmission([*script_options(script, "#$", GRAMMAR), ("-hard", ""), *given])
        script = (
            with_shell(script, job.options["-S"])
            if "-S" in job.options
            else with_own_interpreter(script, path)
        )
        job.wrap_script(
            as_login_script(script) if interpreter_of(script) in _LOGIN_SHELLS else script, script
        )
        job.draft.command = words[1:]
    program = (words[0].split() or ["job"])[0] if job.switched["-b"] else "".join(words[:1])
    job.name_by_default(os.path.basename(program) if program not in ("", "-") else "STDIN")
    job.note("command", program or "STDIN")
    if job.tasks:
        limit = job.options.get("-tc", "0")
        job.draft.array = job.task_range() + (f"%{limit}" if limit != "0" else "")
    job.draft.depend = _dependency(call, job)
    _name_files(job)
    _add_variables(job, call.home)
    return job


def _dependency(call: Invocation, job: SgeSubmission) -> str | None:
    tests = []
    for name, each in job.predecessors.items():
        is_id = re.fullmatch("[0-9]{1,18}", name)
        # Grid Engine does not wait for a job that it does not have, and pipelines count on that.
        if find_job(call.connection, name) if is_id else search(call.connection, [call.user], name):
            tests.append(f"ended({name if is_id else values.text_constant(name)}{'[*]' * each})")
    return " && ".join(tests) or None


def _name_files(job: SgeSubmission) -> None:
    base = job.draft.cwd or os.path.expanduser("~")

    def file(given: str | None, letter: str) -> str:
        usual = f"%x.{letter}%A" + (".%a" if job.tasks else "")
        return usual if given is None else in_directory(given, base, usual)

    job.draft.stdout = file(job.draft.stdout, "o")
    job.draft.stderr = None if job.switched["-j"] else file(job.draft.stderr, "e")
    job.draft.append = True


def _add_variables(job: SgeSubmission, home: str) -> None:
    job.record_origin("SGE_O_", home)
    job.patterns |= _PATTERNS
    base = job.draft.cwd or os.path.expanduser("~")
    stdout = job.draft.stdout or ""
    for name, pattern in (("SGE_STDOUT_PATH", stdout), ("SGE_STDERR_PATH", job.draft.stderr or stdout)):
        job.patterns[name] = os.path.join(values.literal(base), pattern)
    if job.draft.pe is not None:
        job.patterns |= {"PE": "%{pe}", "PE_HOSTFILE": "%{pe_hostfile}"}
    tasks = job.tasks
    task_values = ("%a", tasks.start, tasks[-1], tasks.step) if tasks else ("undefined",) * 4
    job.patterns |= dict(zip(_TASK_VARIABLES, map(str, task_values), strict=True))
    job.env |= {"SGE_ROOT": home, "SGE_CELL": "default", "SGE_BINARY_PATH": f"{home}/bin/{ARCH}"}
    job.env |= {"ARC": ARCH, "SGE_ARCH": ARCH, "SGE_ACCOUNT": job.notes.get("account", "sge")}
    job.env |= {"SGE_CWD_PATH": base, "ENVIRONMENT": "BATCH"}


def _synchronize(call: Invocation, job: Json, reply: str) -> int:
    from rmgr.frontend.following import run_to_end

    status = run_to_end(call.connection, job, lambda _: say(reply))
    for ended in elements(call.connection, [find_job(call.connection, job["id"]) or job], finished_too=True):
        say(f"Job {ended['id']} exited with exit code {shell_status(ended)}.")
    return status
