"""bhosts, lsload and lshosts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from rmgr.compat.columns import row, show
from rmgr.compat.invocation import Invocation
from rmgr.compat.listing import slots_by_host
from rmgr.compat.lsf.conf import UNITS, unit_for_limits
from rmgr.compat.lsf.expressions import MB, sections, selection
from rmgr.compat.lsf.ids import host_selector
from rmgr.compat.options import Grammar
from rmgr.model.errors import invalid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

_INDICES = {"r15s": 6, "r1m": 6, "r15m": 6, "ut": 5, "pg": 6, "io": 6, "ls": 4, "it": 6}
_INDICES |= dict.fromkeys(("tmp", "swp", "mem"), 6)
_RUN_QUEUES = ("r15s", "r1m", "r15m")
_LOAD_STATUS = {"locked": "lockU", "closed": "ok", "reserved": "ok", "unreach": "-ok"}
_NOT_LOAD = ("queue_paused", "host_suspended_job")
_CLOSED_FOR = {
    "locked": "closed_Lock",
    "closed": "closed_Adm",
    "reserved": "closed_Adm",
    "busy": "closed_Busy",
}
_SLOT_HEADING = ("JL/U", "MAX", "NJOBS", "RUN", "SSUSP", "USUSP", "RSV")


def _hosts(call: Invocation, options: dict[str, str], names: list[str]) -> list[Json]:
    tests, order = [], None
    for kind, body in sections(options.get("-R", "")):
        if kind == "select":
            tests.append(f"({selection(body, UNITS[unit_for_limits(call.home)])})")
        elif kind == "order":
            index = body.partition(":")[0].strip()
            # LSF lists the best first, and a minus reverses that.
            most_first = (index.lstrip("-") in ("mem", "swp", "tmp", "it")) != index.startswith("-")
            order = "-" * most_first + index.lstrip("-")
        else:
            raise invalid(f"-R: {kind}[{body}] has no meaning in a list of hosts")
    selector = ",".join(host_selector(call.connection, name) for name in names) or None
    return list(
        call.connection.items("/v1/hosts", hosts=selector, where=" && ".join(tests) or None, sort=order)
    )


def _index_text(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    if name in ("tmp", "swp", "mem"):
        return f"{value / MB:.0f}M" if value < 10_000 * MB else f"{value / 1024 / MB:.0f}G"
    if name in ("ls", "it", "io"):
        return str(int(value / {"ls": 1, "it": 60, "io": 1024}[name]))
    return f"{value:.0%}" if name == "ut" else f"{value:.1f}"


def _texts(amounts: Json, names: list[str]) -> list[str]:
    return [_index_text(name, amounts.get(name)) for name in names]


def _site_indices(call: Invocation) -> list[str]:
    return [index["name"] for index in call.connection.get("/v1/cluster")["indices"] if not index["built_in"]]


def lsload(call: Invocation) -> int:
    options, names = Grammar("-w -l -E -N", "-R").read_all(call.words)
    long = "-l" in options
    indices = [name for name in _INDICES if long or name != "io"] + (_site_indices(call) if long else [])
    widths = [-24 if options.keys() & {"-w", "-l"} else -16, 6, *(_INDICES.get(name, 7) for name in indices)]
    lines = [row(widths, ("HOST_NAME", "status", *indices))]
    for host in _hosts(call, options, names):
        load = dict(host["load"])
        # rmgr's run queues are for one CPU, as those of -E and -N are.
        for name in () if options.keys() & {"-E", "-N"} else _RUN_QUEUES:
            load[name] = load.get(name) and load[name] * host["facts"].get("ncpus", 1)
        status = _LOAD_STATUS.get(host["status"], host["status"])
        if status == "busy" and all(reason["code"] in _NOT_LOAD for reason in host["reasons"]):
            status = "ok"
        lines.append(row(widths, (host["name"], status, *(_texts(load, indices) if host["load"] else ()))))
    show(lines)
    return 0


def lshosts(call: Invocation) -> int:
    options, names = Grammar("-w -l", "-R").read_all(call.words)
    widths = (*((-26, 10, 12) if "-w" in options else (-12, 7, 9)), 6, 6, 7, 7, 7, -1)
    heading = ("HOST_NAME", "type", "model", "cpuf", "ncpus", "maxmem", "maxswp", "server", "RESOURCES")
    lines = [] if "-l" in options else [row(widths, heading)]
    for host in _hosts(call, options, names):
        facts = host["facts"]
        kind, model = facts.get("type", facts.get("os", "-")), facts.get("model", facts.get("arch", "-"))
        cpus = int(facts["ncpus"]) if "ncpus" in facts else "-"
        memory = f"{facts['physmem'] / MB:.0f}M" if "physmem" in facts else "-"
        server, labels = "Yes" if host["slots"]["total"] else "No", f"({' '.join(host['labels'])})"
        if "-l" not in options:
            lines.append(row(widths, (host["name"], kind, model, "1.0", cpus, memory, "-", server, labels)))
            continue
        widths_of_one = (-11, 11, 6, 6, *[7] * 6)
        cells = (kind, model, "1.0", cpus, "-", memory, "-", "-", "0", server)
        titles = (
            "type",
            "model",
            "cpuf",
            "ncpus",
            "ndisks",
            "maxmem",
            "maxswp",
            "maxtmp",
            "rexpri",
            "server",
        )
        lines += ["", f"HOST_NAME:  {host['name']}", row(widths_of_one, titles), row(widths_of_one, cells)]
        lines += ["", f"RESOURCES: {labels}", "", "LOAD_THRESHOLDS:"]
        limits = _texts(host["sched"], list(_INDICES))
        lines += [
            row([width + (name == "ls") for name, width in _INDICES.items()], r) for r in (_INDICES, limits)
        ]
    show(lines)
    return 0


def _batch_status(host: Json) -> str:
    if host["status"] != "ok":
        return str(_CLOSED_FOR.get(host["status"], host["status"]))
    if any(reason["code"] == "host_exclusive" for reason in host["reasons"]):
        return "closed_Excl"
    return "closed_Full" if host["slots"]["used"] >= host["slots"]["total"] else "ok"


def bhosts(call: Invocation) -> int:
    options, names = Grammar("-w -l -a -noheader", "-R").read_all(call.words)
    hosts = _hosts(call, options, names)
    used: Counter[tuple[str, str]] = Counter()
    for (name, _, phase), slots in slots_by_host(call.connection).items():
        used[name, "running" if phase == "unknown" else phase] += slots
    widths = (-19, -16 if "-w" in options else -13, 4, *[7] * 6)
    plain = not options.keys() & {"-l", "-noheader"}
    lines = [row(widths, ("HOST_NAME", "STATUS", *_SLOT_HEADING))] if plain else []
    site_indices = _site_indices(call) if "-l" in options else []
    for host in hosts:
        slots_in = [used[host["name"], phase] for phase in ("running", "suspended", "stopped")]
        counts = ("-", host["slots"]["total"], sum(slots_in), *slots_in, 0)
        status = _batch_status(host)
        if "-l" in options:
            lines += _long_host(host, status, counts, [*_INDICES, *site_indices])
        else:
            lines.append(
                row(widths, (host["name"], status if "-w" in options else status.split("_")[0], *counts))
            )
    show(lines)
    return 0


def _long_host(host: Json, status: str, counts: tuple[object, ...], indices: list[str]) -> Iterator[str]:
    widths = (-15, 6, 6, *[7] * 6, 16)
    yield f"HOST  {host['name']}"
    yield row(widths, ("STATUS", "CPUF", *_SLOT_HEADING, "DISPATCH_WINDOW"))
    yield row((*widths[:-1], 7), (status, "1.00", *counts, "-"))
    yield from ("", " CURRENT LOAD USED FOR SCHEDULING:")
    load_widths = [-12, *(5 if name == "ls" else 6 if name in _INDICES else 7 for name in indices)]
    yield row(load_widths, ("", *indices))
    yield row(load_widths, (" Total", *_texts(host["load"], indices)))
    yield row(load_widths, (" Reserved", *_texts({"mem": host["mem"]["used"]}, indices)))
    yield from ("", " LOAD THRESHOLD USED FOR SCHEDULING:")
    yield row(load_widths, ("", *indices))
    yield row(load_widths, (" loadSched", *_texts(host["sched"], indices)))
    yield row(load_widths, (" loadStop", *_texts(host["stop"], indices)))
    for action in (host["closed"], *host["locks"]):
        if action and action["reason"]:
            yield from ("", f"ADMIN ACTION COMMENT:  {action['reason']}")
    yield ""
