"""The fields of a job's request. Each is declared here, and nowhere else.

The API's bodies, the stored records, the views, the command line's options and the front ends' draft are all built
from these groups. The command line imports this module, so it imports only `limits`: the annotations stay text
until `structs` looks them up in `kinds`.
"""

from __future__ import annotations

from rmgr.model.limits import OPEN_SLOTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import TypeVar, dataclass_transform

    from rmgr.model import kinds

    T = TypeVar("T")
else:

    def dataclass_transform(**_how: object) -> object:
        return lambda group: group


class Field:
    name: str
    # Its annotation, as text.
    annotation: str

    def __init__(
        self,
        default: object,
        description: str,
        help: str | None = None,
        flags: tuple[str, ...] = (),
        metavar: str | None = None,
        requires: str | None = None,
        null: str | None = None,
        in_change: str | None = None,
    ) -> None:
        self.default, self.description, self.requires = default, description, requires
        # What null means in a submission. In a change it always means unchanged.
        self.null = null
        # A sentence that holds only in a change.
        self.in_change = in_change
        # None where the command line has no option for it.
        self.help = help
        self.flags, self.metavar = flags, metavar


def field(default: T, description: str, *, requires: str | None = None, null: str | None = None) -> T:
    """A field that the command line has no option for. Any value but the default `requires` that feature of hosts."""
    return Field(default, description, requires=requires, null=null)  # type: ignore[return-value]


def option(
    default: T,
    help: str,
    description: str | None = None,
    *,
    flags: tuple[str, ...] = (),
    metavar: str | None = None,
    requires: str | None = None,
    null: str | None = None,
    in_change: str | None = None,
) -> T:
    """A field with an option of its name, unless it has `flags`. The API is described by its `help` by default."""
    description = description or f"{help[0].upper()}{help[1:]}."
    return Field(default, description, help, flags, metavar, requires, null, in_change)  # type: ignore[return-value]


@dataclass_transform(kw_only_default=True)
class Group:
    """In a group's class each field has its default, and `fields_of` gives its declaration."""

    def __init_subclass__(cls) -> None:
        own = {name: declared for name, declared in vars(cls).items() if isinstance(declared, Field)}
        for name, declared in own.items():
            declared.name, declared.annotation = name, cls.__annotations__[name]
            setattr(cls, name, declared.default)
        for base in cls.__bases__:
            own |= _FIELDS.get(base, {})
        _FIELDS[cls] = own


_FIELDS: dict[type, dict[str, Field]] = {}


def fields_of(group: type[Group]) -> dict[str, Field]:
    """Its own, and then those of the groups that it includes."""
    return _FIELDS[group]


class Sizing(Group):
    """Carried whole into `Needs`, which the scheduler reads. `modify` can change these."""

    slots: kinds.SlotRange | None = option(
        None,
        "how many slots; with a range (4-8, 4-), as many as are available",
        "The number of slots, or the minimum of a range.",
        null="the queue's default, or 1",
        flags=("-n", "--slots"),
    )
    max_slots: kinds.Slots | None = field(
        None,
        f"The maximum of a range: the job gets as many slots as are available. {OPEN_SLOTS} means no maximum.",
    )
    mem: kinds.Bytes | None = option(
        None, "memory for the whole job, like 4G", "Memory to reserve for the whole job."
    )
    mem_per_slot: kinds.Bytes | None = option(
        None, "memory for each slot", "Memory to reserve for each slot, in place of `mem`."
    )
    mem_per_host: kinds.Bytes | None = option(
        None, "memory on each of its hosts", "Memory to reserve on each of its hosts, in place of `mem`."
    )
    mem_limit: kinds.MemLimit | None = option(
        None,
        "kill the job if it uses more memory; default: what it reserves",
        "The job is killed if it uses more memory than this in all. With 0, only the queue's `max.mem` applies.",
        null="the memory that it reserves",
    )
    time: kinds.Seconds | None = option(
        None, "limit on run time, like 1h30m", "The limit on run time.", null="the queue's default"
    )
    gpus: kinds.Quantity | None = option(None, "GPUs on each of the job's hosts")
    gpu_model: kinds.Text | None = option(
        None, "only GPUs whose name holds this text, in any letter case", requires="cards"
    )
    gpu_mem: kinds.Bytes | None = option(None, "only GPUs with at least this much memory", requires="cards")
    scratch: kinds.Bytes | None = option(
        None, "space in $TMPDIR on each host; the job is killed if it uses more", requires="scratch"
    )
    where: kinds.Text | None = option(
        None,
        "only on hosts where this holds, like 'mem > 8G && !desktop'",
        "An expression that its hosts must match.",
        in_change='"" removes it.',
        metavar="EXPR",
    )
    reservation: kinds.Text | None = option(
        None,
        "only on this reservation's hosts, once it has begun",
        "Only on this reservation's hosts, once it has begun.",
        in_change='"" removes it.',
        metavar="NAME",
    )
    order: kinds.HostOrder = option(
        (),
        "take the hosts that are best by these first; --order=-mem reverses",
        "Indices, or `slots` for free slots, by which the best hosts are taken first. A leading `-` reverses one.",
    )


class Placement(Sizing):
    """Carried whole into `Needs` too. These stay as they were submitted."""

    pe: kinds.Name | None = option(
        None,
        "a parallel environment, to span hosts; may be a wildcard",
        "A parallel environment, which lets the job span hosts. It may be a wildcard.",
    )
    slots_per_host: kinds.Slots | None = option(
        None,
        "exactly this many slots on each host",
        "Exactly this many slots on each host, whatever the parallel environment's rule.",
    )
    tasks: kinds.Slots | None = option(
        None,
        "room for this many tasks, on as few hosts as can be; in place of -n",
        "Room for this many tasks, on as few hosts as can be. In place of `slots`.",
        null="one for each host, or `tasks_per_host`",
    )
    cpus_per_task: kinds.Slots | None = option(
        None, "the slots of each task, which are all on one host", null="1"
    )
    tasks_per_host: kinds.Slots | None = option(
        None, "tasks on each host; with --tasks, the most", "The tasks on each host. With `tasks`, the most."
    )
    min_hosts: kinds.HostRange | None = option(
        None,
        "on this many hosts; with a range (2-4), as many as are available, or as few as --tasks need",
        "The number of hosts, or the minimum of a range.",
        flags=("--host-count",),
    )
    max_hosts: kinds.Slots | None = field(None, "The maximum of a range of hosts.")
    gpus_per_task: kinds.Slots | None = option(None, "GPUs for each task")
    gpus_per_job: kinds.Slots | None = option(None, "GPUs in all, shared evenly among its hosts or its tasks")
    whole_hosts: bool = option(False, "take all the slots and GPUs of each of its hosts")
    exclusive: bool = option(False, "share its hosts with no other job")
    mode: kinds.Name | None = option(None, "a mode that its hosts must be switched to")


class Process(Group):
    """Carried whole into `Launch`, which the agent reads. Every user can see these."""

    cwd: kinds.Directory | None = option(
        None,
        "default: the current directory",
        "The working directory: an absolute path, which must exist on the host.",
        null="the user's home",
    )
    stdout: kinds.FilePattern | None = option(
        None,
        "%j is the id, %a the index, %x the name",
        "The output file.",
        null="`rmgr-%j.out`",
        flags=("-o", "--output"),
    )
    stderr: kinds.FilePattern | None = option(
        None,
        "default: with the output",
        "The error file.",
        null="wherever `stdout` goes",
        flags=("-e", "--error"),
    )
    stdin: kinds.FilePattern | None = option(
        None, "read input from this file", "A file to read input from.", null="no input"
    )
    append: bool = option(
        False, "add to the output files", "Add to the output files, and do not truncate them."
    )
    attach: bool = field(
        False, "Input, and output that has no file, go through the job's task `main`. Not for arrays."
    )
    umask: kinds.Umask = field(0o022, "The job's umask, as a number: 18 is octal 022.")
    group: kinds.Name | None = field(
        None, "The job's primary group, one of the user's.", null="the account's own", requires="group"
    )
    suspend_signal: kinds.SignalNumber | None = option(
        None, "sent before a suspend", "The number of a signal that is sent before the job is suspended."
    )
    kill_signal: kinds.SignalNumber | None = option(
        None, "sent in place of SIGTERM", "The number of a signal that is sent in place of SIGTERM."
    )
    warn: kinds.SignalBefore | None = option(
        None,
        "like USR1@5m: sent that long before the time limit, and at the start of an eviction",
        "A signal and a duration, like `USR1@5m`. It is sent that long before the time limit, and at the start of "
        "an eviction.",
        requires="warn",
    )
    warn_to: kinds.Audience | None = option(
        None,
        "who gets that signal: only the script, or only its tasks; default: all that handle it",
        "Who gets the signal in `warn`: only the script, or only its tasks.",
        null="all processes that handle it",
        requires="steps",
    )
    grace: kinds.Seconds | None = option(
        None,
        "from the signal that ends or evicts it to SIGKILL; default: the time in --warn, or the queue's",
        "The time from the signal that ends or evicts it to SIGKILL.",
        null="the duration in `warn`, or the queue's `kill_grace`",
    )
    send: kinds.Paths = option(
        (),
        "a file or folder that goes with the job, which then runs in a folder of its own; repeatable",
        "Files and folders that go with the job. The Python client uploads them. Over HTTP, these only name what "
        "`snapshot` holds.",
    )
    keep: kinds.Globs = option(
        (),
        "what is saved from that folder when the job ends, like 'results/**'; repeatable",
        "What is saved from the job's own folder when it ends, as patterns like `results/**`.",
    )
    checkpoint: kinds.Text | None = option(
        None,
        "the file or folder that it resumes from after a move; implies --rerunnable",
        "The file or folder that it resumes from after a move. It implies `rerunnable`.",
        metavar="PATH",
    )
    image: kinds.Text | None = option(
        None,
        "run in this container image, like docker://python:3.12 or img.sif",
        "The container image to run in: an address like `docker://python:3.12`, or a path from the job's directory.",
        metavar="REF",
        requires="image",
    )
    move_after: kinds.Seconds | None = option(
        None,
        "evict it once it has been suspended this long and another host is free; 10m with --checkpoint",
        "Evict it once the system has kept it suspended this long, and another host could take it. It implies "
        "`rerunnable`.",
        null="10 minutes with `checkpoint`",
    )


class Queueing(Group):
    """Worked into the job's own record by `submission`. `modify` can change these."""

    queue: kinds.Name | None = option(
        None,
        "default: the cluster's default queue; with a,b the first that has room",
        "The queue to run in. With several, like `a,b`, the first that has room.",
        null="the default queue",
        flags=("-q", "--queue"),
    )
    project: kinds.Name | None = option(
        None,
        "the project that it is charged to; default: $RMGR_PROJECT, or your only one",
        "The project that it is charged to.",
        null="the user's project; a user in several must name one",
    )
    name: kinds.Name | None = option(
        None,
        "default: the script's or command's name",
        "The job's name.",
        null="the program's name, or `script`",
    )
    depend: kinds.LongText | None = option(
        None,
        "only once this holds, like 'done(41) || failed(prep)'",
        "A dependency, such as `done(41)`.",
        in_change='"" removes it.',
        metavar="EXPR",
    )
    begin: kinds.Instant | None = option(
        None, "not before 19:00, '2027-01-31 19:00' or +2h", "The job does not start before this time."
    )
    priority: kinds.Priority = option(
        0,
        "among your own jobs; higher goes first",
        "The job's place among its user's own jobs. Higher goes first.",
    )
    rerunnable: bool | None = option(
        None,
        "whether it may be started again elsewhere",
        "Whether it may be started again elsewhere.",
        null="as the queue says, but false with `attach`",
    )
    notify: kinds.Occasions = option(
        (),
        "mail you at any of start, end, fail, suspend; or all, or none",
        "When its user gets mail. `end` includes `fail`. An array sends each once, and its elements none.",
    )
    mail_to: kinds.Addresses = option(
        (),
        "send that mail to these users or addresses of the site's domain; default: you",
        "Who gets that mail in place of its user: names, or addresses in the site's domain.",
    )


class Changeable(Queueing, Sizing):
    pass


class Content(Group):
    """What `submission` turns into something else: blobs, hosts that exist, an array."""

    script: str | None = field(None, "The text of a script to run.")
    script_base64: bytes | None = field(None, "A script that is not UTF-8, in place of `script`.")
    snapshot: kinds.Digest | None = field(
        None,
        "The digest of uploaded files. The job runs in a folder of its own, which has them.",
        requires="files",
    )
    programs: kinds.Programs = field(
        (), "Paths of programs that the command will run. A host that lacks one cannot start the job."
    )
    use: kinds.Resources = option({}, "a counted resource; repeatable", "Counted resources, by name.")
    hosts: kinds.HostList = option(
        (),
        "only these hosts, in this order, like a,a,node[1-4]",
        "Only these hosts, in this order. A string may be a range, a glob or a group. A `HostLimit` has `name`, "
        "`slots` and `max_slots`. If a name repeats, each mention is one slot.",
    )
    array: kinds.LongText | None = option(
        None,
        "like 1-100:2%10: every second index, ten at once",
        "The indices of an array, such as `1-100:2%10`.",
        metavar="RANGES",
    )
    each: kinds.Rows | None = option(
        None,
        "an array with an element for each row of a CSV file; {column} in the command is the row's value",
        "Makes an array with an element for each row, numbered from 1. `{column}` in the command is the row's "
        "value. `array` may then choose among the rows, or be only a limit like `%10`.",
    )
    hold: bool = option(False, "wait for `rmgr release`", "The job does not start until it is released.")
    singleton: bool = option(
        False,
        "wait until your earlier jobs of the same name have finished",
        "The job waits until its user's earlier jobs of the same name have finished.",
    )
    retries: kinds.Retries = option(
        0, "run it again this many times if it fails", "How many times to run the job again after a failure."
    )
    env: kinds.Variables | None = option(
        None, "set a variable; repeatable", "The job's environment.", null="a minimal one"
    )
    env_base64: Sequence[bytes] = field(
        (), "More variables, each as `NAME=VALUE`, for those that are not UTF-8.", requires="env_bytes"
    )
    env_patterns: kinds.Texts = field(
        {}, "More variables, whose values are patterns that are filled in on the host."
    )
    ulimits: kinds.Ulimits = field(
        {},
        "Soft limits, as far as the host's hard limits allow: `as`, `core`, `cpu`, `data`, `fsize`, "
        "`memlock`, `nofile`, `nproc`, `stack`. A limit of null is unlimited.",
    )
    terminal: kinds.Terminal | None = field(
        None, "Gives the job a terminal of `rows` and `columns`. This implies `attach`."
    )
    notes: kinds.Texts = field({}, "Text that is kept with the job and never acted on.")


class JobFields(Queueing, Placement, Content, Process):
    """All but the command, which `JobRequest` has first."""
