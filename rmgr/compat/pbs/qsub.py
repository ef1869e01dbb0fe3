"""PBS's qsub."""

from __future__ import annotations

import os
import re

from rmgr.compat import values
from rmgr.compat.invocation import Invocation, this_host
from rmgr.compat.login import as_login_command, as_login_script, with_shell
from rmgr.compat.options import Grammar, split_list, split_words
from rmgr.compat.pbs import SERVER
from rmgr.compat.pbs.ids import queue_in, read_id, shown_id
from rmgr.compat.pbs.resources import SHAPES, read_resources
from rmgr.compat.script import script_options
from rmgr.compat.sending import send
from rmgr.compat.submission import Submission, absolute, in_directory
from rmgr.frontend.origin import current_dir
from rmgr.frontend.output import say
from rmgr.frontend.script import check_command, check_directives, read_script, with_own_interpreter
from rmgr.model.errors import invalid, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json
    from rmgr.compat.options import Given
    from rmgr.frontend.draft import Draft

_NOTED = {"-A": "account", "-P": "project", "-M": "mail_user", "-k": "keep_files"}
# Torque has f and p. PBS Pro's j asks for mail from each element, which an array here does not send.
_MAIL_LETTERS = {"b": "start", "e": "end", "a": "fail", "f": "fail", "n": "", "p": "", "j": ""}
_VALUED = "-N -q -l -t -J -W -d -w -o -e -j -v -S -a -p -r -F -c -m " + " ".join(_NOTED)
GRAMMAR = Grammar(
    "-V -h -n -z -I",
    _VALUED,
    attached=_VALUED,
    refused={
        "-u": "a job runs as its submitter",
        "-X": "there is no X11 forwarding",
        "-D": "jobs do not change their root directory",
        "-T": "use the queue's pre_command and post_command",
        "-C": "directives begin with #PBS",
        "-R": "output files are not removed",
        "-L": "use -l nodes or -l select",
    },
)
_TESTS = {"after": "started", "afterok": "done", "afternotok": "failed", "afterany": "ended"}
_TESTS |= {f"{word}array": test for word, test in _TESTS.items()} | {"afterstartarray": "started"}


class PbsSubmission(Submission):
    def __init__(self, directives: Given, given: Given) -> None:
        super().__init__()
        self.options = dict(directives + given)
        self.blocks = False
        self.umask: int | None = None
        self._resources: dict[str, str] = {}
        self.take(directives, self._read)
        # The command line's shape replaces the script's, whichever form each has.
        scripted = {name: self._resources.pop(name) for name in SHAPES & self._resources.keys()}
        self.take(given, self._read)
        if not SHAPES & self._resources.keys():
            self._resources |= scripted
        if self._resources:
            self.note("resources", ",".join(f"{name}={text}" for name, text in self._resources.items()))
        read_resources(self, self._resources)
        # PBS's default is -m a.
        if "-M" in self.options and "-m" not in self.options:
            self.ask_for_mail(["fail"])

    def _read(self, flag: str, value: str) -> None:
        draft = self.draft
        match flag:
            case "-N":
                draft.name = value
            case "-q":
                self.queues = [queue] if (queue := queue_in(value)) else []
            case "-l":
                for item in split_list(value):
                    name, _, amount = item.partition("=")
                    self._resources[name.strip().lower()] = amount.strip()
            case "-t" | "-J":
                draft.array = value
            case "-W":
                self._attributes(value)
            case "-d" | "-w":
                draft.cwd = absolute(value)
            case "-j" if value not in ("oe", "eo", "n"):
                raise values.not_a("oe, eo or n", value)
            case "-c" if value not in ("n", "none", "u"):
                raise invalid("there are no checkpoints")
            case "-S" if not re.fullmatch(r"/[^\s,@]+", value):
                raise values.not_a("the absolute path of one shell", value)
            case "-V" | "-v" | "-a" | "-p" | "-r":
                self.read_posix_option(flag, value)
            case "-h":
                draft.hold = True
            case "-m":
                self.read_mail_letters(value, _MAIL_LETTERS)
            case "-n":
                draft.exclusive = True
            case _ if flag in _NOTED:
                self.note(_NOTED[flag], value)

    def _attributes(self, text: str) -> None:
        for item in re.split(r",(?=\w+=)", text):
            name, _, value = item.partition("=")
            if name == "depend":
                self.draft.depend = " && ".join(map(_dependency, split_list(value)))
            elif name == "block":
                self.blocks = values.yes(value)
            elif name == "umask" and re.fullmatch("0?[0-7]{1,3}", value):
                self.umask = int(value, 8)
            elif name == "max_run_subjobs":
                self.options["limit"] = str(values.whole(value))
            else:
                raise invalid(
                    f"{quoted(item)} cannot be honoured: use depend, block, umask or max_run_subjobs"
                )


def _dependency(text: str) -> str:
    kind, *ids = text.split(":")
    if kind not in _TESTS or not ids:
        raise invalid(
            f"depend={text} cannot be honoured: use after, afterok, afternotok or afterany with ids"
        )
    return " && ".join(f"{_TESTS[kind]}({each})" for word in ids for each in read_id(word))


def qsub(call: Invocation) -> int:
    job = _translate(call)
    request = job.request(call)
    if job.umask is not None:
        request.umask = job.umask
    if "-I" in job.options:
        return _interact(call, request, job.queues)
    submitted = send(call, request, job.queues)

    def reply(record: Json) -> None:
        if "-z" not in job.options:
            say(shown_id(record))

    if not job.blocks:
        reply(submitted)
        return 0
    from rmgr.frontend.following import run_to_end

    return run_to_end(call.connection, submitted, reply)


def _translate(call: Invocation) -> PbsSubmission:
    given, words = GRAMMAR.read(call.words, anywhere=True)
    shell = os.environ.get("SHELL", "")
    shell = shell if re.fullmatch(r"/\S*sh", shell) else "/bin/sh"
    if words[:1] == ["--"] or (not words and ("-I", "") in given):
        job = PbsSubmission([], given)
        shell = job.options.get("-S", shell)
        job.draft.command = words[1:] if words else as_login_command(shell, f"exec {shell}")
        check_command("".join(words[1:2]), job.draft.cwd or os.path.expanduser("~"))
        job.name_by_default("STDIN")
    elif len(words) > 1:
        raise invalid(f"{quoted(words[1])} follows the script; give its arguments with -F")
    else:
        path = words[0] if words else "-"
        script = read_script(path)
        check_directives(script, "#PBS")
        job = PbsSubmission(script_options(script, "#PBS", GRAMMAR), given)
        if "-S" not in job.options:
            script = with_own_interpreter(script, path)
        own_shell = "-S" not in job.options and script.startswith(b"#!")
        shell = job.options.get("-S", shell)
        script = script if own_shell else with_shell(script, shell)
        job.wrap_script(as_login_script(script, shell), script)
        job.draft.command = split_words(job.options.get("-F", ""))
        job.name_by_default(os.path.basename(words[0]) if words and words != ["-"] else "STDIN")
    if "limit" in job.options and job.draft.array is not None:
        job.draft.array = f"{job.draft.array.partition('%')[0]}%{job.options['limit']}"
    job_id = f"%A[%a].{SERVER}" if job.draft.array is not None else f"%A.{SERVER}"
    if "-I" not in job.options:
        _name_files(job, job_id)
    _add_variables(job, job_id, call.home)
    return job


def _name_files(job: PbsSubmission, job_id: str) -> None:
    here, options = current_dir(), job.options
    known = {"JOBID": job_id, "JOBNAME": "%x", "ARRAYID": "%a", "ARRAY_INDEX": "%a"}
    known["O_WORKDIR"] = values.literal(here)
    patterns = {form.format(name): to for name, to in known.items() for form in ("$PBS_{}", "${{PBS_{}}}")}
    patterns["^array_index^"] = "%a"
    index = "-%a" if "-t" in options else ".%a" if "-J" in options else ""
    paths = {}
    for letter in "oe":
        path = options.get(f"-{letter}", "./")
        host, colon, rest = path.partition(":")
        if colon and rest.startswith("/"):
            if host not in ("localhost", this_host(), this_host().partition(".")[0]):
                raise invalid(f"-{letter}: {quoted(path)} cannot be honoured: files are not copied to a host")
            path = rest
        pattern = values.path_pattern(path, patterns)
        pattern = in_directory(pattern, here, f"%x.{letter}%A{index}")
        # Torque gives each element a file of its own, whatever the name.
        if "-t" in options and "%a" not in pattern and pattern != os.devnull:
            pattern += index
        paths[letter] = os.path.join(values.literal(here), pattern.removeprefix("./"))
    joined = options.get("-j", "n")
    job.draft.stdout = paths["e" if joined == "eo" else "o"]
    job.draft.stderr = paths["e"] if joined == "n" else None


def _add_variables(job: PbsSubmission, job_id: str, home: str) -> None:
    job.record_origin("PBS_O_", home)
    job.patterns |= {"PBS_JOBID": job_id, "PBS_JOBNAME": "%x", "PBS_QUEUE": "%q", "PBS_O_QUEUE": "%q"}
    job.patterns |= {"PBS_NODEFILE": "%{slot_hostfile}", "PBS_NP": "%n", "PBS_NUM_NODES": "%{host_count}"}
    if job.draft.array is not None:
        job.patterns |= {"PBS_ARRAYID": "%a", "PBS_ARRAY_INDEX": "%a", "PBS_ARRAY_ID": f"%A[].{SERVER}"}
    draft = job.draft
    each = (draft.tasks_per_host or 0) * (draft.cpus_per_task or 1)
    each = 1 if draft.pe else each or draft.slots_per_host or draft.slots or 1
    if draft.cpus_per_task:
        job.patterns["PBS_NP"] = "%{task_count}"
    job.env |= {"NCPUS": str(each), "PBS_NUM_PPN": str(each), "PBS_SERVER": SERVER}
    job.env["PBS_ENVIRONMENT"] = "PBS_INTERACTIVE" if "-I" in job.options else "PBS_BATCH"


def _interact(call: Invocation, request: Draft, queues: list[str]) -> int:
    from rmgr.frontend.attached import Session

    def submit(request: Draft) -> Json:
        return send(call, request, queues)

    def submitted(job: Json) -> None:
        print(f"qsub: waiting for job {shown_id(job)} to start", flush=True)

    def started(job: Json) -> None:
        print(f"qsub: job {shown_id(job)} ready\n", flush=True)

    return Session(call.connection, request, submit, os.isatty(0), submitted, started).run()
