"""A job's request while a dialect's options fill it in, and what the submit commands have in common."""

from __future__ import annotations

import os
import re
import sys

from rmgr.compat import programs, values
from rmgr.compat.invocation import Invocation, this_host
from rmgr.compat.login import PATH_FIRST, PATH_LAST
from rmgr.compat.options import split_list
from rmgr.frontend.draft import Draft
from rmgr.frontend.origin import current_dir, environment
from rmgr.frontend.paths import expand_directory
from rmgr.model.errors import Refusal, nearest, quoted
from rmgr.model.limits import MAX_ADDRESSES, MAX_NAME_CHARS, MAX_TEXT_CHARS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from rmgr.client.transport import Connection
    from rmgr.compat.options import Given

# The parallel environment of a job that may span hosts and names none.
SPREAD = "mpi"
# A job that submits another must not hand these on as that job's own.
_OF_THE_PARENT = (
    *("PE", "PE_HOSTFILE", "PBS_ARRAYID", "PBS_ARRAY_INDEX", "PBS_ARRAY_ID"),
    *("LSB_JOBINDEX_END", "LSB_JOBINDEX_STEP", "LSB_OUTPUTFILE", "LSB_ERRORFILE"),
)
_SETTINGS = ("RMGR_DIR", "RMGR_URL", "RMGR_CA", "RMGR_OUTAGE_WAIT", "RMGR_SUSPENDED_AS_RUNNING")


def absolute(path: str) -> str:
    """Of a directory that an option names."""
    path = expand_directory(path)
    return os.path.normpath(path if os.path.isabs(path) else os.path.join(current_dir(), path))


def own_environment() -> dict[str, str]:
    return {name: value for name, value in environment().items() if name not in _OF_THE_PARENT}


def kept_settings(home: str) -> dict[str, str]:
    """So that a job with a fresh environment finds these commands, and they find the cluster."""
    path = f"{home}/bin:/usr/local/bin:/usr/bin:/bin:{os.path.dirname(sys.executable)}"
    return {"PATH": path} | {name: os.environ[name] for name in _SETTINGS if name in os.environ}


def in_directory(pattern: str, base: str, default_name: str) -> str:
    """An output path that names a directory means the dialect's usual file there."""
    if pattern.endswith("/") or os.path.isdir(os.path.join(base, pattern.replace("%%", "%"))):
        return os.path.join(pattern, default_name)
    return pattern


class Submission:
    # Parsl abandons a submit command after 120 s without ending it, and would never learn of the job.
    parsl_seconds = 110.0

    def __init__(self) -> None:
        self.draft = Draft()
        self.notes: dict[str, str] = {}
        # Names or wildcards; with none, the default queue.
        self.queues: list[str] = []
        # Conditions on hosts, all of which must hold.
        self.where: list[str] = []
        # Resources by the site's own names, each with its value.
        self.wishes: dict[str, str] = {}
        self.inherit = False
        self.withheld: set[str] = set()
        self.env: dict[str, str] = {}
        self.patterns: dict[str, str] = {}
        self.script: bytes | None = None

    def take(self, given: Given, read: Callable[[str, str], None]) -> None:
        """Has each option read, and names it in any refusal."""
        for flag, value in given:
            try:
                read(flag, value)
            except Refusal as refusal:
                raise Refusal(refusal.code, f"{flag}: {refusal.message}") from None

    def note(self, name: str, value: str) -> None:
        self.notes[name[:MAX_NAME_CHARS]] = os.fsencode(value).decode(errors="replace")[:MAX_TEXT_CHARS]

    def name_by_default(self, name: str) -> None:
        name = os.fsencode(name).decode(errors="replace")[:MAX_NAME_CHARS]
        self.draft.name = self.draft.name or name or None

    def read_posix_option(self, flag: str, value: str) -> None:
        """Those that the qsub of Grid Engine and that of PBS read alike."""
        match flag:
            case "-V":
                self.inherit = True
            case "-v":
                self.set_variables(value)
            case "-a":
                self.draft.begin = values.packed_time(value)
            case "-p":
                self.draft.priority = values.whole(value, None)
            case "-r":
                self.draft.rerunnable = values.yes(value)

    def read_mail_letters(self, letters: str, meanings: dict[str, str]) -> None:
        """The `-m` of either qsub. A letter with an empty meaning asks for no mail."""
        if not letters or set(letters) - {*meanings, ","}:
            raise values.not_a(f"some of the letters {', '.join(meanings)}", letters)
        self.note("mail_events", letters)
        self.ask_for_mail(filter(None, map(meanings.get, letters)))

    def ask_for_mail(self, occasions: Iterable[str]) -> None:
        if wanted := list(dict.fromkeys(occasions)):
            self.draft.notify = wanted
        else:
            vars(self.draft).pop("notify", None)

    def set_variables(self, listed: str) -> None:
        """`A=1,B`: a name alone takes its value here."""
        for item in split_list(listed):
            name, equals, value = item.partition("=")
            if equals or name in os.environ:
                self.env[name] = value if equals else os.environ[name]

    def reserve(self, resource: str, count: int) -> None:
        self.draft.use = {**self.draft.use, resource: count}

    def lay_out(self, hosts: int, each: int) -> None:
        self.draft.slots, self.draft.slots_per_host = hosts * each, each if hosts > 1 else None

    def record_origin(self, prefix: str, home: str) -> None:
        """For Grid Engine and PBS, whose jobs get a fresh environment with copies of a few variables."""
        own = own_environment()
        for name in ("HOME", "LOGNAME", "PATH", "SHELL", "LANG", "MAIL", "TZ"):
            if name in own:
                self.env[prefix + name] = own[name]
        self.env |= {prefix + "HOST": this_host(), prefix + "WORKDIR": current_dir()}
        # So that the job's host makes it one of its own.
        self.withheld |= {"TMPDIR", "TMP"}
        self.prepare_login(home)
        if not self.inherit:
            self.env = kept_settings(home) | self.env

    def wrap_script(self, wrapped: bytes, script: bytes) -> None:
        """`wrapped` is `script` with the #! line that the dialect gives it."""
        self.script, self.draft.programs = wrapped, programs.of_script(wrapped, script)

    def prepare_login(self, home: str) -> None:
        """What a job needs if it reads the login files. A PATH that it was given comes before theirs."""
        given = (own_environment() if self.inherit else {}) | self.env
        self.env |= {
            PATH_FIRST: given.get("PATH") or f"{home}/bin",
            PATH_LAST: os.path.dirname(sys.executable),
        }
        # At level 1, Debian's ~/.bash_logout clears the console, and under `set -e` that fails the job.
        self.env["SHLVL"] = "1"

    def request(self, call: Invocation) -> Draft:
        if (self.draft.name or "").startswith("parsl."):
            call.give_up_after(self.parsl_seconds)
        if self.wishes:
            self._grant_wishes(call.connection)
        inherited = own_environment() if self.inherit else {}
        draft = self.draft
        # Scripts from elsewhere name accounts, which at a site with no projects are only noted.
        named = self.notes.get("project") or self.notes.get("account")
        has_projects = named and call.connection.get("/v1/cluster").get("projects")
        draft.project = (named if has_projects else os.environ.get("RMGR_PROJECT")) or None
        if draft.notify and (listed := self.notes.get("mail_user", "").replace(",", " ").split()):
            draft.mail_to = [address[:MAX_NAME_CHARS] for address in listed[:MAX_ADDRESSES]]
        if self.script:
            draft.take_script(self.script)
        draft.take_process({name: inherited[name] for name in inherited.keys() - self.withheld} | self.env)
        draft.where, draft.env_patterns = self.condition(), self.patterns
        draft.notes = {"submit_host": this_host(), **self.notes}
        return draft

    def condition(self) -> str | None:
        parts = list(dict.fromkeys(self.where))
        return parts[0] if len(parts) == 1 else " && ".join(f"({part})" for part in parts) or None

    def _grant_wishes(self, connection: Connection) -> None:
        """Only the cluster knows whether a name is a count to reserve, a label, or a value to compare."""
        cluster = connection.get("/v1/cluster")
        kinds = {index["name"]: index["unit"] for index in cluster["indices"]}
        counted = dict.fromkeys(cluster["resources"], "count")
        for host in connection.items("/v1/hosts", fields="name,labels,facts,resources"):
            for name, fact in host["facts"].items():
                kinds[name] = {str: "text", bool: "label"}.get(type(fact), "number")
            kinds |= dict.fromkeys(host["labels"], "label")
            counted |= dict.fromkeys(host["resources"], "count")
        kinds |= counted
        spelt = {name.lower(): name for name in kinds}
        for asked, value in self.wishes.items():
            name = asked if asked in kinds else spelt.get(asked.lower())
            if name is None:
                raise Refusal("not_found", f"unknown resource {quoted(asked)}{nearest(asked, kinds)}")
            self.take([(name, value)], lambda name, value: self._grant(name, kinds[name], value))

    def _grant(self, name: str, kind: str, value: str) -> None:
        if kind == "count":
            self.reserve(name, values.whole(value or "1", 0))
        elif kind == "label":
            wanted = value in ("", "1") or (value != "0" and values.yes(value))
            self.where.append(name if wanted else f"!{name}")
        elif kind == "text":
            choices = (f"{name} == {values.text_constant(choice)}" for choice in value.split("|"))
            self.where.append(" || ".join(choices))
        elif kind == "bytes":
            self.where.append(f"{name} >= {values.size(value)}B")
        elif kind == "seconds":
            self.where.append(f"{name} >= {values.clock(value):f}s")
        elif re.fullmatch(values.NUMBER, value):
            self.where.append(f"{name} >= {value}")
        else:
            raise values.not_a("a number", value)
