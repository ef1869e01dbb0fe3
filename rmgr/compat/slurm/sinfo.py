"""sinfo."""

from __future__ import annotations

import re

from rmgr.compat.columns import epoch
from rmgr.compat.invocation import Invocation
from rmgr.compat.slurm import nodes, readers
from rmgr.compat.slurm.formats import Format, lines_above
from rmgr.compat.slurm.getopt import LongOptions
from rmgr.compat.slurm.jobvalues import show_time, uid_text
from rmgr.compat.slurm.spellings import show_duration
from rmgr.model.errors import invalid, quoted
from rmgr.model.hostnames import fold_in_order, natural_key

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from rmgr.client.messages import Json
    from rmgr.compat.slurm.formats import Fields

_OPTIONS = LongOptions(
    "all|a clusters|cluster|M= dead|d exact|e federation format|o= Format|O= hide iterate|i= json? "
    "list-reasons|R local long|l noconvert Node|N nodes|n= noheader|h partition|p= reservation|T responding|r "
    "sort|S= states|t= summarize|s verbose|v yaml?"
)
# The first whose options are all given. `#` is the width of the longest name.
_FORMATS = {
    "summarize": "%#P %.5a %.10l %.16F %N",
    "Node long": "%#N %.6D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
    "Node": "%#N %.6D %.#P %6t",
    "list-reasons long": "%20E %12U %19H %6t %N",
    "list-reasons": "%20E %9u %19H %N",
    "long": "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
    "": "%#P %.5a %.10l %.6D %.6t %N",
}
_NARROWEST_NAME = 9
_MONITORING_SECONDS = 30
_OTHER_SPELLINGS = {
    "alloc": "allocated",
    "mix": "mixed",
    "resv": "reserved",
    "drng": "draining",
    "no_respond": "not_responding",
}
# Slurm's states that no host is ever in.
_NEVER = (
    "cloud comp completing fail future futr maint npc perfctrs planned power_down powering_down powered_down "
    "powering_up reboot_issued reboot_requested unk unknown"
)


class _Line:
    """Nodes that look alike in the format, in one partition or, if it shows none, in any."""

    def __init__(self, queue: Json) -> None:
        self.queue = queue
        self.hosts: dict[str, Json] = {}


def _shared(value: Callable[[Json], object], empty: object = "n/a") -> Callable[[_Line], object]:
    return lambda line: next((value(host) for host in line.hosts.values()), empty)


def _least(value: Callable[[Json], int]) -> Callable[[_Line], object]:
    def shown(line: _Line) -> str:
        values = set(map(value, line.hosts.values()))
        return f"{min(values, default=0)}{'+' * (len(values) > 1)}"

    return shown


def _span(value: Callable[[Json], float | None], form: str) -> Callable[[_Line], object]:
    def shown(line: _Line) -> str:
        known = [it for it in map(value, line.hosts.values()) if it is not None]
        return "-".join(dict.fromkeys(format(pick(known), form) for pick in (min, max))) if known else "N/A"

    return shown


def _tally(hosts: Iterable[Json], of_cpus: bool) -> list[int]:
    """Allocated, idle, other, and their sum."""
    counts = [0, 0, 0]
    for host in hosts:
        total, used = (
            (host["slots"]["total"], host["slots"]["used"]) if of_cpus else (1, int(bool(host["jobs"])))
        )
        used = 0 if nodes.is_down(host) else min(used, total)
        counts[0] += used
        counts[2 if nodes.is_down(host) or nodes.is_drained(host) else 1] += total - used
    return [*counts, sum(counts)]


def _counted(of_cpus: bool, parts: int = 4) -> Callable[[_Line], object]:
    return lambda line: "/".join(map(str, _tally(line.hosts.values(), of_cpus)[:parts]))


def _cpus(host: Json) -> int:
    return int(host["slots"]["total"])


def _mib(host: Json) -> int:
    return int(host["mem"]["total"] >> 20)


def _author(host: Json) -> str:
    by = nodes.node_reason(host)[1]
    return f"{by}({uid})" if (uid := uid_text(by)) else by


_OF_PARTITIONS: Fields = {
    "a available": ("AVAIL", lambda line: nodes.partition_state(line.queue)[:5]),
    "B maxcpuspernode": ("MAX_CPUS_PER_NODE", lambda _: "UNLIMITED"),
    "g groups": ("GROUPS", lambda _: "all"),
    "h oversubscribe": ("OVERSUBSCRIBE", lambda _: "NO"),
    "I priorityjobfactor": ("PRIO_JOB_FACTOR", lambda _: 1),
    "l time": ("TIMELIMIT", lambda line: nodes.time_bound(line.queue, "max", "infinite", short=True)),
    "L defaulttime": ("DEFAULTTIME", lambda line: nodes.time_bound(line.queue, "default", "n/a", short=True)),
    "M preemptmode": ("PREEMPT_MODE", lambda line: line.queue["preempt_mode"]),
    "p prioritytier priority": ("PRIO_TIER", lambda line: line.queue["priority"]),
    "P partition": ("PARTITION", lambda line: line.queue["name"] + "*" * line.queue["default"]),
    "r root": ("ROOT", lambda _: "no"),
    "R partitionname": ("PARTITION", lambda line: line.queue["name"]),
    "s size": ("JOB_SIZE", lambda _: "1-infinite"),
    "S allocnodes": ("ALLOCNODES", lambda _: "all"),
}
# Nodes that differ in one of these are on different lines.
_PARTING: Fields = {
    "b features_act": ("ACTIVE_FEATURES", _shared(nodes.features, "(null)")),
    "E reason": ("REASON", _shared(lambda host: nodes.node_reason(host)[0], "none")),
    "f features": ("AVAIL_FEATURES", _shared(nodes.features, "(null)")),
    "G gres": ("GRES", _shared(nodes.gres, "(null)")),
    "H timestamp": ("TIMESTAMP", _shared(lambda host: show_time(nodes.node_reason(host)[2], "Unknown"))),
    "n nodehost": ("HOSTNAMES", _shared(lambda host: host["name"], "")),
    "o nodeaddr": ("NODE_ADDR", _shared(lambda host: host["name"], "")),
    "t statecompact": ("STATE", _shared(lambda host: nodes.STATES[nodes.node_state(host)])),
    "T statelong": ("STATE", _shared(nodes.node_state)),
    "u user": ("USER", _shared(lambda host: nodes.node_reason(host)[1])),
    "U userlong": ("USER", _shared(_author)),
    "v version": ("VERSION", _shared(lambda host: host["agent_version"] or "N/A")),
    "allocmem": ("ALLOCMEM", _shared(lambda host: host["mem"]["used"] >> 20, 0)),
    "gresused": ("GRES_USED", _shared(lambda host: nodes.gres(host, "used"), "(null)")),
    "statecomplete": ("STATECOMPLETE", _shared(lambda host: "+".join(nodes.state_flags(host)))),
}
# And in these, with --exact.
_SIZES: Fields = {
    "c cpus": ("CPUS", _least(_cpus)),
    "d disk": ("TMP_DISK", _least(nodes.disk_mib)),
    "e freemem": ("FREE_MEM", _span(nodes.free_mib, "d")),
    "m memory": ("MEMORY", _least(_mib)),
    "O cpusload": ("CPU_LOAD", _span(nodes.cpu_load, ".2f")),
    "X sockets": ("SOCKETS", _least(_cpus)),
    "z socketcorethread": ("S:C:T", lambda line: f"{_least(_cpus)(line)}:1:1"),
}
_FIELDS: Fields = {
    **_OF_PARTITIONS,
    **_PARTING,
    **_SIZES,
    "A nodeai": ("NODES(A/I)", _counted(of_cpus=False, parts=2)),
    "C cpusstate": ("CPUS(A/I/O/T)", _counted(of_cpus=True)),
    "D nodes": ("NODES", lambda line: len(line.hosts)),
    "F nodeaiot": ("NODES(A/I/O/T)", _counted(of_cpus=False)),
    "N nodelist": ("NODELIST", lambda line: fold_in_order(sorted(line.hosts, key=natural_key))),
    "V cluster": ("CLUSTER", lambda _: "N/A"),
    "w weight": ("WEIGHT", lambda _: 1),
    "Y cores": ("CORES", lambda _: 1),
    "Z threads": ("THREADS", lambda _: 1),
}


def _by_least(value: Callable[[Json], Any]) -> Callable[[_Line], Any]:
    return lambda line: sorted(map(value, line.hosts.values()))[:1]


_ORDERS: dict[str, Callable[[_Line], Any]] = {
    "#P": lambda line: line.queue["place"],
    **dict.fromkeys("tT", _by_least(lambda host: -list(nodes.STATES).index(nodes.node_state(host)))),
    **dict.fromkeys("Nno", _by_least(lambda host: natural_key(host["name"]))),
    "c": _by_least(_cpus),
    "d": _by_least(nodes.disk_mib),
    "e": _by_least(lambda host: nodes.free_mib(host) or 0),
    "l": lambda line: line.queue["limits"]["max"]["time"] or float("inf"),
    "m": _by_least(_mib),
    "O": _by_least(lambda host: nodes.cpu_load(host) or 0),
}
_OF_RESERVATIONS: Fields = {
    "n": ("RESV_NAME", lambda it: it["name"]),
    "t": ("STATE", lambda it: "ACTIVE" if it["active"] else "INACTIVE"),
    "S": ("START_TIME", lambda it: show_time(it["begins_at"], "")),
    "e": ("END_TIME", lambda it: show_time(it["ends_at"], "")),
    "d": ("DURATION", lambda it: show_duration(epoch(it["ends_at"]) - epoch(it["begins_at"]))),
    "N": ("NODELIST", lambda it: fold_in_order(it["hosts"])),
}


def sinfo(call: Invocation) -> int:
    given, words = _OPTIONS.read(call.words, anywhere=True)
    readers.refuse_operands(words)
    options = dict(given)
    # Snakemake exits if that one fails. A site's monitoring must hear of an outage.
    if options != {"format": "%P"}:
        call.give_up_after(_MONITORING_SECONDS)
        defaults = readers.from_environment(
            SINFO_FORMAT="format", SINFO_PARTITION="partition", SINFO_SORT="sort"
        )
        options = defaults | options

    def show() -> int:
        readers.check_common(call, options)
        (_show_reservations if "reservation" in options else _show_nodes)(call, options)
        return 0

    return readers.answering(lambda: readers.repeatedly(options, show), "slurm_load_partitions")


def _read_states(text: str) -> list[set[str]]:
    """A node must have all of one of the sets."""
    known = {*nodes.STATES, "down", "drain", "not_responding", "all", *_NEVER.split()}
    choices = [
        {_OTHER_SPELLINGS.get(word, word) for word in part.split("&")}
        for part in text.lower().split(",")
        if part
    ]
    for word in (word for choice in choices for word in choice - known):
        raise invalid(f"invalid state specified: {quoted(word)}")
    return choices


def _chosen(call: Invocation, options: dict[str, str]) -> list[Json]:
    choices = _read_states(options.get("states", "down,drain" if "list-reasons" in options else "all"))
    return [
        host
        for host in nodes.find_nodes(call.connection, options.get("nodes"))
        if any(choice <= {"all", nodes.node_state(host), *nodes.state_flags(host)} for choice in choices)
        and ("responding" if nodes.is_down(host) else "dead") not in options
    ]


def _show_nodes(call: Invocation, options: dict[str, str]) -> None:
    hosts, every = _chosen(call, options), list(call.connection.items("/v1/queues"))
    named = options["partition"].split(",") if options.get("partition") else None
    queues: list[Json] = [
        queue | {"place": place, "preempt_mode": nodes.preempt_mode(queue, every)}
        for place, queue in enumerate(every)
        if named is None or queue["name"] in named
    ]
    names = {"N": [host["name"] for host in hosts], "P": [queue["name"] + "*" for queue in queues]}
    usual = next(form for needed, form in _FORMATS.items() if options.keys() >= set(needed.split()))
    text = re.sub(
        "#([NP])",
        lambda match: f"{max([_NARROWEST_NAME, *map(len, names[match[1]])])}{match[1]}",
        options.get("format", usual),
    )
    form = Format(_FIELDS, "node", text, options.get("Format"))
    lines = _lines(form, options, queues, hosts)
    order = "N" if "Node" in options else "#P,-t"
    form.sort(lines, options.get("sort", order), _ORDERS)
    above = lines_above(options, lambda: call.connection.get("/v1/cluster")["name"])
    form.show(lines, "noheader" not in options, above)


def _lines(form: Format, options: dict[str, str], queues: list[Json], hosts: list[Json]) -> list[_Line]:
    parting = {*_OF_PARTITIONS, *_PARTING, *(_SIZES if "exact" in options else ())}
    columns = [column for column in form.columns if column.key in parting]
    shows_partitions = (
        any(column.key in _OF_PARTITIONS for column in columns) and "list-reasons" not in options
    )
    lines: dict[object, _Line] = {}
    for queue in queues:
        own = [host for host in hosts if queue["name"] in host["queues"]]
        if not own and shows_partitions and "Node" not in options:
            lines[queue["name"]] = _Line(queue)
        for host in own:
            alone = _Line(queue)
            alone.hosts[host["name"]] = host
            key = (
                (queue["name"], host["name"])
                if "Node" in options
                else tuple(it.value(alone) for it in columns)
            )
            lines.setdefault(key, alone).hosts[host["name"]] = host
    return list(lines.values())


def _show_reservations(call: Invocation, options: dict[str, str]) -> None:
    reservations = list(call.connection.items("/v1/reservations"))
    width = max([_NARROWEST_NAME, *(len(it["name"]) for it in reservations)])
    form = Format(_OF_RESERVATIONS, "reservation", f"%{width}n  %.8t  %.19S  %.19e  %.11d  %N")
    form.show(reservations, "noheader" not in options)
