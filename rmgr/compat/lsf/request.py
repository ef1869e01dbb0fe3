"""bsub's options as a job's request."""

from __future__ import annotations

import os
import re

from rmgr.compat import values
from rmgr.compat.lsf.expressions import dependency, host_order, sections, selection
from rmgr.compat.options import Grammar, split_list
from rmgr.compat.submission import SPREAD, Submission, absolute, in_directory
from rmgr.model.errors import invalid, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from rmgr.compat.options import Given

_NOTED = {
    "-P": "project",
    "-G": "user_group",
    "-g": "job_group",
    "-Jd": "description",
    "-u": "mail_user",
    "-We": "estimated_time",
    "-B": "mail_at_start",
    "-N": "mail_at_end",
    "-Ne": "mail_on_failure",
}
_MAIL = {"-B": "start", "-N": "end", "-Ne": "fail"}
_SWITCHES = "-K -I -Ip -Is -H -x -r -rn -B -N -Ne -Zs"
VALUED = "-J -q -n -nnodes -M -W -R -m -w -b -sp -gpu -o -oo -e -eo -i -cwd -env -L -U -P -G -g -Jd -u -We"
REFUSED = {
    "-a -app -jsdl": "there are no submission hooks or application profiles",
    "-alloc_flags -csm -core_isolation -step_cgroup": "there is no IBM CSM",
    "-sla": "there are no service classes",
    "-E -Ep": "put the command in the job, or in the queue's pre_command or post_command",
    "-c -C -D -F -S -T -p -v -ul": "only memory (-M) and run time (-W) are limited",
    "-t": "there are no deadlines; limit the run time with -W",
    "-k -mig": "there are no checkpoints",
    "-f -is -stage -data": "files are not copied between hosts",
    "-Q": "jobs are not requeued by their exit status",
    "-wa -wt": "no warning is sent before the time limit",
    "-outdir": "give the directory in -o and -e",
    "-XF -IX -IS -ISp -ISs": "there is no ssh or X11 forwarding",
    "-pack": "submit each job by itself, or use an array",
}
GRAMMAR = Grammar(_SWITCHES, VALUED, attached="-n -W -M -q -J -R -P", refused=REFUSED)
_ADDING_UP = ("-R", "-env")
_ALTERNATIVES = {"-oo": "-o", "-eo": "-e", "-rn": "-r", "-Ip": "-I", "-Is": "-I", "-K": "-I"}
_PATH_PATTERNS = {"%J": "%A", "%I": "%a"}
_GPU_DEFAULTS = ("mps=no", "aff=no", "gvendor=nvidia")
_GPU_RESOURCES = ("ngpus", "ngpus_physical", "ngpus_excl_p", "ngpus_excl_t", "ngpus_shared")


def combine(directives: Given, command_line: Given) -> Given:
    """The command line beats the directives, and an earlier directive a later one."""
    settled = {_ALTERNATIVES.get(flag, flag) for flag, _ in command_line} - {"-env"}
    kept = []
    for flag, value in directives:
        if (kind := _ALTERNATIVES.get(flag, flag)) not in settled:
            kept.append((flag, value))
            if flag not in _ADDING_UP:
                settled.add(kind)
    return kept + command_line


def _path(text: str) -> str:
    return values.path_pattern(text, _PATH_PATTERNS)


class LsfSubmission(Submission):
    def __init__(self, given: Given, unit: int) -> None:
        super().__init__()
        self._unit = unit
        self.options = dict(given)
        self.inherit = not self.options.keys() & {"-env", "-L"}
        # As LSF names them, best first.
        self.hosts: list[str] = []
        self._selections: list[str] = []
        self._span: dict[str, int] = {}
        self._memory: dict[str, int] = {}
        self._memory_scope_given = False
        self._gpus_per_task = False
        self.take(given, self._read)
        self.take([("-R", body) for body in self._selections], self._select)
        given_flags = self.options.keys()
        self.ask_for_mail(occasion for flag, occasion in _MAIL.items() if flag in given_flags)
        # LSF mails the report of a job that has no output file without being asked.
        if "-u" in given_flags and not given_flags & {"-N", "-Ne", "-o", "-oo", "-I", "-Ip", "-Is"}:
            self.ask_for_mail([*self.draft.notify, "end"])

    def _read(self, flag: str, value: str) -> None:
        draft = self.draft
        match flag:
            case "-J":
                array = re.fullmatch(r"(.*)\[([^\[\]]*)\](%[0-9]+)?", value, re.DOTALL)
                if array and re.search("[0-9$]", array[2]):
                    value, draft.array = array[1], array[2] + (array[3] or "")
                draft.name = value or None
            case "-q":
                self.queues = value.split() or [value]
            case "-U":
                draft.reservation = value
            case "-n":
                least, comma, most = value.partition(",")
                draft.slots, draft.max_slots = values.whole(least), values.whole(most) if comma else None
            case "-nnodes":
                self._span["nodes"] = values.whole(value)
            case "-M":
                self._memory["limit"] = values.size(value, self._unit)
            case "-W":
                if not re.fullmatch(f"([0-9]{{1,9}}:)?{values.NUMBER}", value):
                    raise values.not_a("a time like MINUTES or HOURS:MINUTES", value)
                draft.time = values.clock(f"{value}:0") or None
            case "-R":
                self.note("resources", f"{self.notes.get('resources', '')} {value}".strip())
                for name, body in sections(value):
                    self._section(name, body)
            case "-m":
                self.hosts = _preferred_hosts(value)
            case "-w":
                draft.depend = dependency(value)
            case "-b":
                if not re.fullmatch("([0-9]{1,4}:){1,4}[0-9]{1,2}", value):
                    raise values.not_a("a time like [[YEAR:]MONTH:DAY:]HOUR:MINUTE", value)
                draft.begin = values.begin_time([int(part) for part in value.split(":")])
            case "-sp":
                draft.priority = values.whole(value)
            case "-gpu":
                self._gpu(value)
            case "-H":
                draft.hold = True
            case "-x":
                draft.exclusive = True
            case "-r" | "-rn":
                draft.rerunnable = flag == "-r"
            case "-i":
                draft.stdin = _path(value)
            case "-cwd":
                if re.search("%[A-Z]", value):
                    raise invalid(f"{quoted(value)} cannot be honoured: no directory is made for a job")
                draft.cwd = absolute(value)
            case "-env":
                self._environment(value)
            case _ if flag in _NOTED:
                self.note(_NOTED[flag], value or "yes")

    def _section(self, name: str, body: str) -> None:
        if name == "select":
            self._selections.append(body)
        elif name == "rusage" and "||" not in body:
            for item in re.split("[:,]", body):
                resource, _, amount = item.partition("=")
                self._reserve(resource.strip(), amount.strip())
        elif name == "span" and (span := re.fullmatch(r"(hosts|ptile) ?= ?(\S+)", body, re.IGNORECASE)):
            kind, count = span[1].lower(), values.whole(span[2], -1)
            if count == 0 or (kind == "ptile" and count < 0) or (kind == "hosts" and count > 1):
                raise invalid(f"span[{body}] cannot be honoured: use hosts=1 or ptile=N")
            self._span[kind] = count
        elif name == "order":
            self.draft.order = host_order(body)
        else:
            why = {
                "affinity": "a queue with bind = true gives each slot a CPU",
            }.get(name, "use select[...], rusage[NAME=N], span[hosts=1], span[ptile=N] or order[...]")
            raise invalid(f"{name}[{body}] cannot be honoured: {why}")

    def _reserve(self, resource: str, text: str) -> None:
        amount, _, scope = text.lower().partition("/")
        name = resource.lower()
        if scope not in ("", "job") and (name, scope) != ("mem", "task"):
            raise invalid(f"{resource}={text} cannot be honoured: give the amount for the whole job")
        if name == "mem":
            self._memory["per_slot" if scope == "task" else "reserved"] = values.size(amount, self._unit)
            self._memory_scope_given = bool(scope)
        elif name in ("tmp", "swp", "swap"):
            self._selections.append(f"{name} >= {amount}")
        elif name in _GPU_RESOURCES:
            self.draft.gpus = values.whole(amount, 0)
        elif name in ("duration", "decay"):
            # Holding the resource to the job's end gives the job all that it asked for.
            self.note(f"rusage_{name}", amount)
        elif not name:
            raise invalid("rusage has an amount with no name")
        else:
            self.reserve(resource, values.whole(amount, 0))

    def _select(self, _: str, body: str) -> None:
        self.where.append(selection(body, self._unit, self.draft.use))

    def _gpu(self, text: str) -> None:
        self.draft.gpus = 1
        for item in text.split(":") if text.strip() != "-" else ():
            key, _, value = item.strip().lower().partition("=")
            as_typed = item.strip().partition("=")[2]
            if key == "num" and (count := re.fullmatch("([0-9]+)(/task|/host)?", value)):
                self.draft.gpus, self._gpus_per_task = values.whole(count[1], 0), count[2] == "/task"
            elif key == "gmodel" and (model := re.fullmatch("(?i)(.+?)(?:-([0-9]+[mgt]b?))?", as_typed)):
                self.draft.gpu_model = model[1]
                self._at_least_gpu_mem(model[2] or "0")
            elif key == "gmem":
                self._at_least_gpu_mem(value)
            elif key in ("mode", "j_exclusive") or f"{key}={value}" in _GPU_DEFAULTS:
                # A job always has its GPUs to itself.
                self.note(f"gpu_{key}", value)
            else:
                raise invalid(f"{quoted(item)} cannot be honoured: choose GPUs by num, gmodel and gmem")

    def _at_least_gpu_mem(self, text: str) -> None:
        self.draft.gpu_mem = max(self.draft.gpu_mem or 0, values.size(text, self._unit)) or None

    def _environment(self, listed: str) -> None:
        for item in split_list(listed):
            name, equals, value = item.partition("=")
            if item.lower() in ("all", "none"):
                self.inherit = item.lower() == "all"
            elif item.startswith("~"):
                self.withheld.add(item[1:])
            elif equals or name in os.environ:
                self.env[name] = value if equals else os.environ[name]

    def settle_amounts(self, per_slot: Callable[[], bool]) -> None:
        """What depends on several options. `per_slot` asks whether the site counts rusage for each slot."""
        draft, span = self.draft, self._span
        slots = draft.slots or span.get("nodes", 1)
        most = draft.max_slots or slots
        each = span.get("ptile")
        if nodes := span.get("nodes"):
            each = each or max(1, slots // nodes)
            if (draft.slots is not None and nodes * each != most) or (nodes > 1 and span.get("hosts") == 1):
                raise invalid(f"-nnodes {nodes} does not agree with -n and span: hosts get equal shares")
            self.lay_out(nodes, each)
        elif span.get("hosts") == 1 or most <= (each or 1):
            each = most
        elif each:
            draft.slots_per_host = each
        else:
            draft.pe = SPREAD
        if self._gpus_per_task:
            if each is None or draft.max_slots:
                raise invalid("-gpu num=N/task needs a fixed -n with span[hosts=1] or span[ptile=N]")
            draft.gpus = (draft.gpus or 0) * each
        # Preferences among hosts come before any order.
        if "+" in self.options.get("-m", ""):
            draft.order = ()
        memory = self._memory
        if "reserved" in memory and not self._memory_scope_given and per_slot():
            memory["per_slot"] = memory.pop("reserved")
            # Under such a site's rules -M is often a slot's too, as Toil sends it.
            if memory.get("limit", 0) < memory["per_slot"] * slots:
                memory["limit"] = memory.get("limit", 0) * most
        self._settle_memory(slots)

    def _settle_memory(self, slots: int) -> None:
        """rusage reserves, and -M limits. With no rusage, -M does both."""
        draft, memory = self.draft, self._memory
        if "reserved" in memory and "limit" not in memory and _divided_by_snakemake(draft.name or ""):
            memory["per_slot"] = memory.pop("reserved")
        reserved, limit = memory.get("reserved", 0), memory.get("limit", 0)
        if memory.get("per_slot", 0) * slots > reserved:
            draft.mem_per_slot, draft.mem_limit = memory["per_slot"], limit
        elif reserved:
            draft.mem, draft.mem_limit = reserved, limit
        elif limit:
            draft.mem = limit

    def settle_output(self) -> None:
        appends = set()
        stem = "%A" if self.draft.array is None else "%A.%a"

        def file(flag: str, suffix: str) -> str | None:
            path = self.options.get(flag + "o", self.options.get(flag))
            if path is None:
                return None
            pattern = in_directory(_path(path), self.draft.cwd or "", f"{stem}.{suffix}")
            # A file named after the job is new, so either way will do.
            if "%A" not in pattern and pattern != os.devnull:
                appends.add(flag + "o" not in self.options)
            return pattern

        self.draft.stdout, self.draft.stderr = file("-o", "out"), file("-e", "err")
        if len(appends) > 1:
            raise invalid("both files are appended to (-o, -e) or both overwritten (-oo, -eo), not one each")
        self.draft.append = False not in appends


def _divided_by_snakemake(name: str) -> bool:
    """It sends one CPU's share, whatever the cluster advertises. Told not to, it fails on rules with no memory."""
    return name.startswith("Snakemake_") and os.environ.get("SNAKEMAKE_LSF_MEMFMT", "").lower() != "perjob"


def _preferred_hosts(text: str) -> list[str]:
    levels = {}
    for word in text.split():
        name, plus, level = word.partition("+")
        if name == "others" or name.endswith("!"):
            raise invalid(f"{quoted(word)} cannot be honoured: list the hosts, best first")
        levels[name] = values.whole(level or "1", 0) if plus else 0
    return sorted(levels, key=lambda name: -levels[name])
