"""rmgr submit, and the making of a job's request from a command line."""

from __future__ import annotations

import argparse
import os

from rmgr.cli.options import add_job_options, check_alternatives, draft_of, overlay, script_options
from rmgr.client.transport import Connection
from rmgr.frontend.arguments import Parser
from rmgr.frontend.caller import Caller
from rmgr.frontend.origin import current_dir, environment, utf8
from rmgr.frontend.output import say, show_json, show_warnings, warn, warn_if_it_never_fits
from rmgr.frontend.script import check_command, check_directives, read_script, with_own_interpreter
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.limits import MAX_SCRIPT_BYTES
from rmgr.model.textfile import read_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from rmgr.client.messages import Json
    from rmgr.frontend.draft import Draft

USAGE = "[OPTIONS] (SCRIPT [ARG...] | -- COMMAND...)"


def run(argv: list[str]) -> int:
    parser = Parser(
        "submit",
        "Queue a script (- is stdin) or a command, and print the job's id. Output goes to rmgr-ID.out.\n"
        "A script is copied now, and may hold these options in #RMGR lines before its first command.",
        "rmgr submit -n 4 --mem 8G --time 2h -- ./train --epochs 10",
        USAGE,
    )
    caller = Caller()
    parser.json_switch()
    options = read_command_line(parser, argv)
    as_json = options.pop("json")
    request = job_request(options)
    job = submit(caller, connection_for(caller), request)
    if as_json:
        show_json(job)
    else:
        say(job["id"])
    warn_if_it_never_fits(job)
    return 0


def submit(caller: Caller, connection: Connection, draft: Draft) -> Json:
    job = _submit_with_files(caller, connection, draft) if draft.send else caller.submit(connection, draft)
    show_warnings(job)
    return job


def _submit_with_files(caller: Caller, connection: Connection, draft: Draft) -> Json:
    from rmgr.client.files.sending import send
    from rmgr.frontend.progress import progress_bar

    def with_snapshot(digest: str) -> Json:
        draft.snapshot = digest
        return caller.submit(connection, draft)

    if not draft.keep and os.isatty(2):
        warn("with no --keep, only its output is saved, and none of the files that it writes")
    with progress_bar("sending") as progress:
        return send(connection, draft.send, current_dir(), with_snapshot, warn, progress, draft.checkpoint)


def connection_for(caller: Caller) -> Connection:
    connection = Connection()
    connection.masters.on_delay = caller.require_present
    connection.masters.on_outage = warn
    return connection


def read_command_line(parser: Parser, argv: list[str]) -> Json:
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add_job_options(parser)
    options = vars(parser.read(argv))
    if options["words"] in ([], ["--"]):
        parser.error("give a script, or a command after --")
    check_alternatives(parser, options)
    _warn_of_late_options(parser, options["words"])
    return options


def _warn_of_late_options(parser: Parser, words: list[str]) -> None:
    for word in words:
        if word == "--":
            return
        option = word.partition("=")[0]
        if option.startswith("--") and parser.has_option(option):
            warn(f"{option} is passed to {quoted(words[0])}; if it is meant for rmgr, put it before that")
            return


def job_request(options: Json) -> Draft:
    options = dict(options)
    first, *rest = options.pop("words")
    script = None if first == "--" else _read_script(first)
    if script is not None:
        options = overlay(script_options(script, "stdin" if first == "-" else first), options)
        script = with_own_interpreter(script, first)
        if first != "-" and not first.startswith(("/dev/", "/proc/")):
            options.setdefault("name", os.fsencode(os.path.basename(first)).decode(errors="replace"))
    elif first != "--":
        here = "." if "send" in options else current_dir()
        rest.insert(0, os.path.join(here, first) if os.path.isfile(first) else first)
    draft = draft_of(options)
    draft.project = draft.project or os.environ.get("RMGR_PROJECT") or None
    if script is not None:
        draft.take_script(script)
    draft.command = [utf8(word, "the argument") for word in rest]
    if "each" in options:
        if options["each"] == first == "-":
            raise invalid("the script and the rows cannot both come from stdin")
        draft.each = _read_rows(options["each"], draft, script is not None)
    if draft.send or draft.keep:
        from rmgr.model.folders import check_own_folder

        check_own_folder(bool(draft.send), draft.cwd, draft.keep, draft.checkpoint)
    cwd = draft.cwd or ""
    if not os.path.isabs(cwd):
        cwd = os.path.normpath(os.path.join(current_dir(), cwd))
    draft.cwd = None if draft.send else utf8(cwd, "the directory")
    if script is None:
        check_command(rest[0], cwd)
    draft.take_process({**({} if options.get("no_inherit_env") else environment()), **(draft.env or {})})
    if "hostfile" in options:
        draft.hosts = _read_hostfile(options["hostfile"])
    return draft


def _read_script(path: str) -> bytes | None:
    """Returns the script's bytes, or None for a program that is run from its path and not copied."""
    if path != "-" and (os.path.isdir(path) or not os.path.exists(path)):
        from shutil import which

        if "/" not in path and which(path):
            return None
        if os.path.isdir(path):
            raise invalid(f"{quoted(path)} is a directory")
        hint = "for a command that only the job's host has, put -- before it"
        if " " in path:
            hint = "for a line of shell, write: -- sh -c 'LINE'"
        raise invalid(f"{quoted(path)} is neither a file here nor a command on PATH; {hint}")
    if path != "-" and _is_program(path):
        return None
    try:
        script = read_script(path)
    except Refusal as refusal:
        if refusal.code == "too_large" or refusal.message.endswith("not a script"):
            raise Refusal(refusal.code, f"{refusal.message}; to run it uncopied, put -- before it") from None
        raise
    check_directives(script, "#RMGR")
    return script


def _is_program(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.X_OK)):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError:
        # It is a program that may be run but not read.
        return True


def _read_rows(path: str, draft: Draft, is_script: bool) -> Json:
    from rmgr.model import rows
    from rmgr.model.rowfile import read_rows

    each = read_rows(path, draft.command, warn)
    # Before any file is sent.
    template = rows.template_of(draft.command, each.columns, is_script)
    for name, value in (draft.env or {}).items():
        rows.refuse_columns_in(f"--env {name}", value, each.columns)
    is_used = any(isinstance(piece, int) for pieces in template for piece in pieces)
    if not (is_used or is_script or "RMGR_ROW_" in "".join(draft.command)):
        names = " ".join(f"{{{rows.key_of(name)}}}" for name in each.columns[:10])
        warn(f"the command names none of the columns {names}, so it has them only as $RMGR_ROW_NAME")
    return {"columns": each.columns, "rows": each.rows}


def _read_hostfile(path: str) -> Sequence[str | Json]:
    from rmgr.model.hostfile import parse_hostfile

    what = f"the host file {quoted(path)}"
    text = read_text(path, what, MAX_SCRIPT_BYTES, errors="replace")
    try:
        return parse_hostfile(text)
    except Refusal as refusal:
        raise invalid(f"{what}: {refusal.message}") from None
