"""Imports slurm.conf and gres.conf."""

from __future__ import annotations

from rmgr.compat import fields
from rmgr.compat.configdraft import ConfigDraft, Setting, Table, Unsupported
from rmgr.compat.slurm.conffile import Settings, read_line
from rmgr.compat.slurm.nodeimport import Nodes, megabytes
from rmgr.compat.slurm.spellings import read_time
from rmgr.compat.sources import Source
from rmgr.model.confignames import check_name
from rmgr.model.errors import invalid, quoted

_STATES = {"UP": {}, "DOWN": {"paused": True}, "DRAIN": {"enabled": False}}
_STATES["INACTIVE"] = _STATES["DOWN"] | _STATES["DRAIN"]
_USUAL_TIER = 1
# Values that ask for nothing.
_IDLE = ("", "no", "none", "0", "all", "unlimited", "infinite")
_OF_DAEMONS = (
    *(
        "slurm",
        "control",
        "backup",
        "auth",
        "cred",
        "statesave",
        "proctrack",
        "task",
        "switch",
        "select",
        "mpi",
    ),
    *("jobacct", "jobcomp", "accountingstorage", "plugin", "returntoservice", "debug", "message", "launch"),
)
_AS_ROOT = "it ran as root; a queue's pre_command and post_command run as the job's user"
_WHY_NOT = {
    **dict.fromkeys(("prolog", "epilog", "prologslurmctld", "epilogslurmctld"), _AS_ROOT),
    **dict.fromkeys(("taskprolog", "taskepilog"), "see a queue's pre_command and post_command"),
    **dict.fromkeys(("maxnodes", "minnodes", "maxcpuspernode"), "rmgr limits a job's slots, not its nodes"),
    **dict.fromkeys(
        ("defmempercpu", "maxmempercpu", "defmempergpu", "maxmempernode"),
        "rmgr's default.mem and max.mem are for the whole job",
    ),
    **dict.fromkeys(("mailprog", "maildomain"), "set up [mail]"),
    **dict.fromkeys(
        ("qos", "accountingstorageenforce"),
        "accounts and limits are in Slurm's database; see [projects] and [limits]",
    ),
    "minjobage": "rmgr keeps finished jobs, with their accounting, for cluster.retention",
    "maxjobcount": "rmgr's limit is max_jobs_per_user",
    "jobrequeue": "a job from sbatch may be requeued unless it has --no-requeue",
    "downnodes": "use `rmgr close`",
    "include": "includes are not followed; give that file too, if you have not",
}
_LISTS_OF_ACCESS = ("allowaccounts", "denyaccounts", "allowqos", "denyqos", "allocnodes")


def import_slurm(sources: list[Source], draft: ConfigDraft) -> None:
    nodes, general = Nodes(draft), Settings()
    later: dict[str, list[Settings]] = {"partitionname": [], "nodeset": [], "gres": []}
    defaults: dict[str, Settings] = {"nodename": {}, "partitionname": {}}
    for settings in (read_line(line) for source in sources for line in source.lines):
        kind, first = next(iter(settings.items()))
        if settings.keys() & {"name", "autodetect"}:
            later["gres"].append(settings)
        elif kind in defaults and first.value.upper() == "DEFAULT":
            defaults[kind] |= settings
        elif kind == "nodename":
            nodes.define(defaults[kind] | settings)
        elif kind in later:
            later[kind].append(defaults.get(kind, {}) | settings)
        elif kind in ("include", "downnodes", "frontendname"):
            draft.top.skip(" ".join(map(str, settings.values())), _WHY_NOT.get(kind, ""))
        elif misplaced := next((settings[key] for key in defaults if key in settings), None):
            raise invalid(f"{first.where}: {misplaced.key} must begin its line")
        else:
            general |= settings
    for settings in later["gres"]:
        nodes.add_gres_line(settings)
    nodes.finish()
    for settings in later["nodeset"]:
        _node_set(draft, nodes, settings)
    _partitions(draft, later["partitionname"], general)
    for key, setting in general.items():
        with draft.cluster.carrying(setting):
            _general(draft, key, setting)


def _node_set(draft: ConfigDraft, nodes: Nodes, settings: Settings) -> None:
    name = settings["nodeset"]
    with draft.groups.carrying(name):
        terms = [fields.host_term(word) for word in fields.words(_text(settings, "nodes"))]
        terms += nodes.with_feature(_text(settings, "feature"))
        draft.groups.values[fields.allowed(check_name, name.value)] = ",".join(
            "*" if it == "all" else it for it in terms
        )


def _text(settings: Settings, key: str) -> str:
    return settings[key].value if key in settings else ""


def _partitions(draft: ConfigDraft, partitions: list[Settings], general: Settings) -> None:
    by_tier = "partition_prio" in _text(general, "preempttype").lower()
    # A partition's own value replaces these.
    keys = ("killwait", "defmempernode", *(("preempttype", "preemptmode") if by_tier else ()))
    inherited = {key: general.pop(key) for key in keys if key in general and partitions}
    inherited.pop("preempttype", None)
    modes = {}
    for own in partitions:
        settings = inherited | own
        name = settings.pop("partitionname")
        queue = fields.define(draft, "queues", name)
        if by_tier and (mode := settings.pop("preemptmode", None)):
            modes[fields.safe_name(name.value)] = set(mode.value.upper().split(",")) & {
                "SUSPEND",
                "REQUEUE",
                "CANCEL",
            }
        if not _text(settings, "nodes").strip():
            queue.values["paused"] = True
            queue.note("paused, since the partition had no nodes")
        # Those that shut users out come last, so that no other list lets them in again.
        for key in sorted(settings, key=lambda key: key in (*_LISTS_OF_ACCESS, "rootonly")):
            with queue.carrying(settings[key]):
                _partition_setting(draft, fields.safe_name(name.value), key, settings[key])
    queues = draft.section("queues")
    for queue in queues.values() if any("priority" in queue.values for queue in queues.values()) else ():
        queue.values.setdefault("priority", _USUAL_TIER)
    _preemption(queues, modes)


def _partition_setting(draft: ConfigDraft, name: str, key: str, setting: Setting) -> None:
    queue, text = draft.section("queues")[name], setting.value
    match key:
        case "nodes":
            sets = draft.groups.values
            terms = [f"@{word}" if word in sets else fields.host_term(word) for word in fields.words(text)]
            if terms and "all" not in terms:
                queue.values["hosts"] = ",".join(terms)
        case "default":
            if fields.boolean(text):
                draft.cluster.values["default_queue"] = name
        case "maxtime" | "defaulttime":
            if text.upper() != "NONE" and (seconds := read_time(text)):
                queue.put(key.removesuffix("time"), "time", fields.seconds(seconds))
        case "state":
            if text.upper() not in _STATES:
                raise invalid(f"{quoted(text)} is none of {', '.join(_STATES)}")
            queue.values |= _STATES[text.upper()]
        case "prioritytier" | "priority":
            queue.values["priority"] = fields.whole(text)
        case "killwait":
            queue.values["kill_grace"] = fields.whole(text)
        case _ if text.lower() in _IDLE or (key, text) in (("minnodes", "1"), ("preemptmode", "OFF")):
            pass
        case "defmempernode":
            queue.put("default", "mem", megabytes(text))
            queue.note(f"{setting} is for the whole job here")
        case "lln":
            queue.values["load_balance"] = fields.boolean(text)
        case "allowgroups":
            fields.add_users(queue, "users", [f"%{word}" for word in fields.words(text)])
        case "rootonly":
            queue.values |= {"users": ["root"]} if fields.boolean(text) else {}
        case "allowaccounts" | "allowqos":
            # A closed queue must never open to everyone.
            queue.values["users"] = []
            raise Unsupported("a queue admits users and groups; it is closed until you list them in users")
        case "denyaccounts" | "denyqos":
            raise Unsupported("list those users or their groups in deny_users")
        case _:
            raise Unsupported(_WHY_NOT.get(key, ""))


def _preemption(queues: dict[str, Table], modes: dict[str, set[str]]) -> None:
    """A partition preempts those of a lower tier that have a mode."""
    tiers = {name: queue.values.get("priority", 0) for name, queue in queues.items()}
    for name, mode in modes.items():
        higher = [queue for other, queue in queues.items() if tiers[other] > tiers[name]] if mode else []
        for queue in higher:
            queue.add("preempts", name)
        if higher and mode != {"SUSPEND"}:
            queues[name].values |= {"preempt_by": "requeue", "rerunnable": True}
            if "CANCEL" in mode:
                queues[name].note(
                    "PreemptMode was CANCEL; here a preempted job is requeued, or else suspended"
                )


def _general(draft: ConfigDraft, key: str, setting: Setting) -> None:
    cluster, text = draft.cluster.values, setting.value
    match key:
        case "clustername":
            cluster["name"] = fields.safe_name(text)
        case "maxarraysize":
            cluster["max_array_size"] = fields.whole(text, least=1)
        case "schedulertype":
            cluster["backfill"] = "backfill" in text.lower()
        case "prioritytype":
            cluster["fair_share"] = "multifactor" in text.lower()
        case "prioritydecayhalflife":
            if not (seconds := read_time(text)):
                raise Unsupported("rmgr's usage always decays")
            cluster["fair_share_half_life"] = fields.seconds(seconds)
        case "licenses":
            for word in fields.words(text):
                with draft.cluster.carrying(setting._replace(value=word)):
                    name, _, written = word.replace("*", ":").partition(":")
                    count = fields.whole(written or "1")
                    draft.table("resources", fields.allowed(check_name, name)).values["count"] = count
        # What rmgr does anyway.
        case _ if key == "grestypes" or (key, text) == ("jobrequeue", "1"):
            pass
        case _:
            of_daemons = "it is about Slurm's own daemons" if key.startswith(_OF_DAEMONS) else ""
            raise Unsupported(_WHY_NOT.get(key, of_daemons))
