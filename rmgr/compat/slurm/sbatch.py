"""sbatch."""

from __future__ import annotations

import os
import re
import sys

from rmgr.compat.invocation import Invocation
from rmgr.compat.login import PATH_FIRST, as_login_script, is_login_script
from rmgr.compat.slurm import files, notes, variables
from rmgr.compat.slurm.options import Options, bad_option, from_variables, grammar
from rmgr.compat.slurm.request import SlurmSubmission, failed
from rmgr.compat.submission import kept_settings
from rmgr.frontend.origin import current_dir
from rmgr.frontend.output import say
from rmgr.frontend.script import check_directives, read_directives, read_script, with_own_interpreter
from rmgr.model.errors import Refusal, invalid, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json
    from rmgr.compat.options import Given

_GRAMMAR = grammar("sbatch")
_MARKER = "#SBATCH"


def sbatch(call: Invocation) -> int:
    job = translate(call)
    options = job.options
    try:
        if "test-only" in options:
            return job.test_only()
        submitted = job.send(job.finished())
    except Refusal as refusal:
        raise failed("Batch job submission failed", refusal) from None
    if "parsable" in options:
        say(submitted["id"] + f";{job.cluster}" * ("clusters" in options))
    elif "quiet" not in options:
        say(f"Submitted batch job {submitted['id']}" + f" on cluster {job.cluster}" * ("clusters" in options))
    return _wait(call, submitted) if "wait" in options else 0


def translate(call: Invocation) -> SlurmSubmission:
    given, words = _GRAMMAR.read(call.words)
    if words[:1] == [":"]:
        raise bad_option("heterogeneous jobs cannot be honoured: all of a job's tasks are alike")
    path, inherited = _find(words[0]) if words else "-", from_variables("sbatch")
    if (line := dict(given).get("wrap")) is not None:
        if words:
            raise invalid("Script arguments not permitted with --wrap option")
        script, name, directives = os.fsencode(f"#!/bin/sh\n{line}\n"), "wrap", []
    else:
        script, name = read_script(path), "sbatch" if path == "-" else os.path.basename(path)
        # Only a person is told of a directive that comes too late.
        directives = _directives(script, name if os.isatty(1) and os.isatty(2) else None)
        if "ignore-pbs" not in dict(directives + inherited + given):
            check_directives(script, _MARKER)
        script = with_own_interpreter(script, path)
    job = SlurmSubmission(call, Options(directives, inherited, given))
    job.name_by_default(name)
    job.draft.command, job.draft.rerunnable = words[1:], "no-requeue" not in job.options
    if path != "-":
        job.note(notes.COMMAND, os.path.normpath(os.path.join(current_dir(), path)))
    # What follows the options may be secret, as may a wrapped command or a variable's value.
    shown = (
        f"--{name}" + f"={value}" * bool(value) for name, value in given if name not in ("wrap", "export")
    )
    job.note(notes.SUBMIT_LINE, " ".join(("sbatch", *shown, *words[:1])))
    job.options.read("array", lambda text: _make_array(job, text))
    _name_files(job)
    _give_environment(job, script)
    return job


def _find(path: str) -> str:
    if "/" in path or path == "-" or os.path.lexists(path):
        return path
    return next(filter(os.path.isfile, (os.path.join(it, path) for it in os.get_exec_path())), path)


def _split(line: str) -> list[str]:
    """As in a shell, but a # starts a comment even inside a word, and a backslash escapes inside either quotes."""
    words = []
    for match in re.finditer(r"""(?:\\.|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\s"'#\\])+|[#"']""", line):
        if match[0] == "#":
            break
        if match[0] in ('"', "'"):
            raise invalid(f"a {match[0]} is not closed")
        pieces = re.findall(r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|((?:\\.|[^"'\\])+)""", match[0])
        words.append(re.sub(r"\\(.)", r"\1", "".join(map("".join, pieces))))
    return words


def _directives(script: bytes, source: str | None) -> Given:
    given: Given = []

    def read(text: str) -> None:
        options, others = _GRAMMAR.read(_split(text) if re.search("[\"'#\\\\]", text) else text.split())
        if others[:1] in (["hetjob"], ["packjob"]):
            raise invalid(f"{others[0]} cannot be honoured: all of a job's tasks are alike")
        if others:
            raise invalid(f"Invalid directive found in batch script: {quoted(others[0])}")
        given.extend(options)

    try:
        read_directives(script, _MARKER, read, source)
    except Refusal as refusal:
        raise bad_option(refusal.message) from None
    return given


def _make_array(job: SlurmSubmission, text: str) -> None:
    from rmgr.model.ranges import ArrayIndices

    # %0 is no limit.
    job.draft.array = re.sub(r"%0+$", "", text.replace("[", "").replace("]", ""))
    indices = ArrayIndices(job.draft.array)
    known = {
        "COUNT": indices.size,
        "MIN": min(span[0] for span in indices.ranges),
        "MAX": max(span[-1] for span in indices.ranges),
        "STEP": indices.ranges[0].step if len(indices.ranges) == 1 else 1,
    }
    job.env |= {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in known.items()}
    job.patterns |= {"SLURM_ARRAY_JOB_ID": "%A", "SLURM_ARRAY_TASK_ID": "%a"}


def _name_files(job: SlurmSubmission) -> None:
    draft, options, is_array = job.draft, job.options, job.draft.array is not None
    draft.stdin, draft.stdout, draft.stderr = (
        options.read(name, lambda path: files.of_job(path, is_array)) for name in ("input", "output", "error")
    )
    draft.stdout = draft.stdout or ("slurm-%A_%a.out" if is_array else "slurm-%j.out")
    draft.append = bool(options.read("open-mode", files.appends))
    if draft.append:
        job.env["SLURM_OPEN_MODE"] = "a"


def _give_environment(job: SlurmSubmission, script: bytes) -> None:
    export, commands = job.options.get("export") or "ALL", f"{job.call.home}/bin"
    job.inherit, named = variables.exported(export)
    job.patterns |= variables.OF_THE_SCRIPT
    first_task = dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"), "0")
    job.env = named | job.env | first_task | {"ENVIRONMENT": "BATCH"}
    if job.inherit:
        job.script, path = script, job.env.get("PATH") or os.environ.get("PATH", os.defpath)
        # mpirun looks for srun there.
        job.env["PATH"] = path if commands in path.split(":") else f"{commands}:{path}"
        if is_login_script(script):
            job.prepare_login(job.call.home)
            # As under Slurm, all else on PATH is what the login files make it.
            job.env[PATH_FIRST] = commands
            job.wrap_script(as_login_script(script), script)
        return
    reads_login_files = export.upper() != "NIL"
    if reads_login_files:
        job.prepare_login(job.call.home)
    job.wrap_script(as_login_script(script) if reads_login_files else script, script)
    own = {
        name: it for name, it in os.environ.items() if name.startswith("SLURM_") and name not in job.withheld
    }
    job.env = kept_settings(job.call.home) | own | job.env


def _wait(call: Invocation, job: Json) -> int:
    """The job's exit code or an array's highest, and 1 for any other failure. Ctrl-C leaves the job alone."""
    from rmgr.frontend.following import Follower
    from rmgr.frontend.outcome import conclude

    sys.stdout.flush()
    job = Follower(call.connection, job).await_end()
    if not conclude(job, quietly=job["counts"] is not None):
        return 0
    ended = call.connection.items("/v1/jobs", array=job["id"], all=True) if job["counts"] else [job]
    return max((it["exit_code"] or 0 for it in ended), default=0) or 1
