"""The job that the options of sbatch, srun or salloc ask for."""

from __future__ import annotations

import re

from rmgr.client.messages import path_of
from rmgr.compat import values
from rmgr.compat.invocation import Invocation, complain
from rmgr.compat.sending import submit, warn_of
from rmgr.compat.slurm import notes, variables
from rmgr.compat.slurm.options import Options, noted
from rmgr.compat.slurm.shape import Shape, counted
from rmgr.compat.slurm.spellings import label_of, read_instant, read_memory, read_time
from rmgr.compat.submission import Submission, absolute
from rmgr.frontend.origin import current_dir
from rmgr.model.errors import Refusal, invalid, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json
    from rmgr.frontend.draft import Draft

_KEPT_AS_WRITTEN = {
    "account": notes.ACCOUNT,
    "constraint": notes.CONSTRAINT,
    "dependency": notes.DEPENDENCY,
    "exclude": notes.EXCLUDE,
    "licenses": notes.LICENSES,
    "mail-type": notes.MAIL_TYPE,
    "mail-user": notes.MAIL_USER,
    "nodelist": notes.NODELIST,
}
# No mail is sent for those with no meaning.
_MAIL_TYPES = {"BEGIN": "start", "END": "end", "ALL": "start end"}
_MAIL_TYPES |= dict.fromkeys(("FAIL", "TIME_LIMIT", "INVALID_DEPEND"), "fail")
_MAIL_TYPES |= dict.fromkeys(("NONE", "REQUEUE", "STAGE_OUT", "ARRAY_TASKS"), "")
_MAIL_TYPES |= {f"TIME_LIMIT_{share}": "" for share in (50, 80, 90)}
_USUAL_WARNING_SECONDS, _USUAL_NICE, _MOST_PRIORITY = 60, 100, 10**6


def map_by(distribution: str) -> str:
    """How ranks go to hosts. The rest of it places them on sockets and cores."""
    first, *others = re.split("[:,]", distribution.lower())
    if first not in ("*", "block", "cyclic"):
        raise invalid(f"{quoted(first)} cannot be honoured: use block or cyclic")
    return "node" if first == "cyclic" else "slot" if "pack" in others else "block"


def check_cluster(options: Options, name: str) -> None:
    if not {name, "all"}.intersection(options.get("clusters", name).split(",")):
        raise invalid(f"there is no cluster {quoted(options['clusters'])}; this one is {name}")


class SlurmSubmission(Submission):
    # Parsl gives each of Slurm's commands 10 s.
    parsl_seconds = 4.0

    def __init__(self, call: Invocation, options: Options) -> None:
        super().__init__()
        self.call, self.options, draft = call, options, self.draft
        self.cluster = ""
        self.shape = shape = Shape(options)
        if (warning := shape.fit_hosts_to_tasks()) and "quiet" not in options:
            complain(f"{call.command}: {warning}")
        self._size()
        self._note_options()
        self.queues = [name for name in options.get("partition", "").split(",") if name]
        draft.name, draft.reservation = options.get("job-name") or None, options.get("reservation") or None
        draft.cwd = options.read("chdir", absolute) or current_dir()
        draft.time, draft.begin = options.read("time", read_time), options.read("begin", read_instant)
        draft.hold = "hold" in options
        nice = options.read("nice", lambda text: values.whole(text, None) if text else _USUAL_NICE)
        priority = options.read("priority", lambda text: values.whole(text, 0)) or -(nice or 0)
        draft.priority = max(-_MOST_PRIORITY, min(priority, _MOST_PRIORITY))
        for name, count in shape.resources.items():
            self.reserve(name, count)
        if space := options.read("tmp", read_memory):
            self.where.append(f"tmp >= {space}B")
        self._warning = options.read("signal", self._signal)
        options.read("licenses", self._licenses)
        options.read("constraint", self._constraint)
        options.read("dependency", self._dependency)
        options.read("mail-type", self._mail_types)
        options.read("distribution", map_by)
        options.read("time-min", read_time)
        self.withheld |= variables.of_a_parent()
        self.env |= variables.of_request(options, shape)
        self.patterns |= variables.OF_THE_JOB

    def _size(self) -> None:
        shape, draft = self.shape, self.draft
        shape.fill_in(draft)
        draft.whole_hosts = bool(self.options.read("exclusive", self._takes_whole_hosts))
        if "overcommit" in self.options:
            # One CPU on each host, which its steps' tasks share.
            draft.tasks = draft.tasks_per_host = None
            self.env["SLURM_OVERCOMMIT"] = "1"
            if count := shape.tasks or (shape.tasks_per_host or 0) * (shape.fewest_hosts or 1):
                self.env |= dict.fromkeys(variables.TASK_COUNT, str(count))
        elif shape.tasks or shape.tasks_per_host or shape.gpus_per_task:
            self.patterns |= variables.TASK_COUNT

    def _takes_whole_hosts(self, scope: str) -> bool:
        if scope not in ("", "exclusive", "user", "mcs", "topo"):
            raise values.not_a("user, mcs or topo", scope)
        self.note("exclusive", scope or "node")
        return scope not in ("user", "mcs")

    def _note_options(self) -> None:
        options = self.options
        for name, note in (
            {name: name.replace("-", "_") for name in noted(self.call.command)} | _KEPT_AS_WRITTEN
        ).items():
            if name in options:
                self.note(note, options[name])
        per_node = options.get("gpus-per-node")
        if gres := ",".join(filter(None, (options.get("gres"), per_node and f"gpu:{per_node}"))):
            self.note(notes.GRES, gres)
        self.note(notes.SUBMITTED_BY, self.call.command)

    def _signal(self, text: str) -> tuple[str, int]:
        from rmgr.model.units import parse_signal

        match = re.fullmatch(r"(?:([BRbr]{1,2}):)?(\w+)(?:@([0-9]{1,9}))?", text)
        if not match:
            raise values.not_a("[B:]SIGNAL[@SECONDS]", text)
        parse_signal(match[2])
        self.draft.warn_to = "script" if "B" in (match[1] or "").upper() else "tasks"
        return match[2], max(1, int(match[3] or _USUAL_WARNING_SECONDS))

    def _licenses(self, text: str) -> None:
        if "|" in text:
            raise invalid("a choice among licences cannot be honoured")
        for name, kind, count in counted(text.replace("*", ":")):
            if kind:
                raise values.not_a("a whole number", kind)
            self.reserve(name.partition("@")[0], count)

    def _constraint(self, text: str) -> None:
        if "*" in text:
            raise invalid("counts cannot be honoured: all of a job's hosts must have the features")
        if not re.fullmatch(r"[\w.&|,()\[\] -]*", text):
            raise values.not_a("features joined by & and |", text)
        draft = self.draft
        if "[" in text and (draft.max_hosts or draft.min_hosts or draft.tasks or 1) > 1:
            raise invalid("[a|b] cannot be honoured on several hosts; choose one feature, or write a|b")
        if text.strip():
            symbols = {"&": " && ", ",": " && ", "|": " || ", "[": "(", "]": ")"}
            text = re.sub(r"[\w.-]+", lambda match: label_of(match[0]), text)
            self.where.append(re.sub(r"&+|\|+|[,\[\]]", lambda match: symbols[match[0][0]], text))

    def _dependency(self, text: str) -> None:
        from rmgr.compat.slurm.dependencies import read_dependency

        self.draft.depend, self.draft.singleton = read_dependency(text)

    def _mail_types(self, text: str) -> None:
        names = [name.strip().upper() for name in text.split(",") if name]
        for name in set(names).difference(_MAIL_TYPES):
            raise values.not_a("NONE, BEGIN, END, FAIL, TIME_LIMIT or ALL", name)
        self.ask_for_mail(" ".join(map(_MAIL_TYPES.__getitem__, names)).split())

    def finished(self) -> Draft:
        draft, connection = self.request(self.call), self.call.connection
        self.cluster = connection.get("/v1/cluster")["name"]
        check_cluster(self.options, self.cluster)
        self.env["SLURM_CLUSTER_NAME"] = self.cluster
        draft.env = {**(draft.env or {}), "SLURM_CLUSTER_NAME": self.cluster}
        if self.options.read("propagate", str.upper) == "NONE":
            draft.ulimits = {}
        if self._warning:
            name, before = self._warning
            limit = draft.time or self._usual_limit()
            draft.warn = f"{name}@{limit / 2 if limit and before >= limit else before}s"
        return draft

    def _usual_limit(self) -> float | None:
        """The shortest that one of its queues would give it."""
        queues = self.call.connection.items("/v1/queues")
        own = (
            it["limits"] for it in queues if it["name"] in self.queues or (it["default"] and not self.queues)
        )
        return min(filter(None, (it["default"]["time"] or it["max"]["time"] for it in own)), default=None)

    def send(self, draft: Draft) -> Json:
        """Slurm refuses a job whose memory or GPUs no host has, and leaves one with too many CPUs pending."""
        job = submit(self.call, draft, self.queues)
        self._refuse_if_too_large(job["id"], job["reasons"])
        warn_of(job)
        return job

    def _refuse_if_too_large(self, id: str, reasons: list[Json]) -> None:
        for text in (reason["text"] for reason in reasons if reason["code"] == "never_fits"):
            if "test-only" in self.options or re.search(r"\b(mem|memory|gpus?)\b", text, re.IGNORECASE):
                self.call.connection.post(path_of("jobs", id, "kill"), {})
                raise Refusal("over_limit", f"Requested node configuration is not available: {text}")

    def test_only(self) -> int:
        """Only the master can say whether it takes a job, so one is submitted on hold and then cancelled."""
        self.ask_for_mail(())
        self.draft.hold = True
        job = self.send(self.finished())
        self._refuse_if_too_large(
            job["id"], self.call.connection.get(path_of("jobs", job["id"], "why"))["reasons"]
        )
        self.call.connection.post(path_of("jobs", job["id"], "kill"), {})
        size = f"{job['request']['slots']} processors in partition {job['queue']}"
        complain(f"{self.call.command}: Job {job['id']} would be accepted, using {size}")
        return 0


def failed(what: str, refusal: Refusal) -> Refusal:
    """With Slurm's words in front, unless it has them, or no master has answered."""
    is_final = refusal.status == 503 or hasattr(refusal, "exit_status")
    return refusal if is_final else Refusal(refusal.code, f"{what}: {refusal.message}")
