"""qhost and qconf."""

from __future__ import annotations

from collections.abc import Iterator

from rmgr.compat.columns import row, show, xml_text
from rmgr.compat.invocation import Invocation
from rmgr.compat.options import Grammar
from rmgr.model.errors import Refusal, invalid, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

_HEADING = "HOSTNAME                ARCH         NCPU NSOC NCOR NTHR  LOAD  MEMTOT  MEMUSE  SWAPTO  SWAPUS"
_WIDTHS = (-24, -13, 4, 5, 5, 5, 6, 8, 8, 8, 8)
_COLUMNS = "arch_string num_proc m_socket m_core m_thread load_avg mem_total mem_used swap_total swap_used"
_MACHINES = {"x86_64": "amd64", "aarch64": "arm64"}


def architecture(host: Json) -> str:
    machine = host["facts"].get("arch")
    return f"lx-{_MACHINES.get(machine, machine)}" if machine else "-"


def load_average(host: Json) -> str:
    each = host["load"].get("r1m")
    return "-" if each is None else f"{each * host['facts'].get('ncpus', 1):.2f}"


def _size(size: float | None) -> str:
    if size is None:
        return "-"
    return f"{size / 2**30:.1f}G" if size >= 2**30 else f"{size / 2**20:.1f}M"


def _cells(host: Json) -> list[object]:
    total, free = host["facts"].get("physmem"), host["load"].get("mem")
    cpus = int(host["facts"].get("ncpus", 0)) or "-"
    used = None if total is None or free is None else max(0, total - free)
    return [architecture(host), cpus, "-", "-", cpus, load_average(host), _size(total), _size(used), "-", "-"]


def _resources(host: Json) -> Iterator[str]:
    known = dict(zip(_COLUMNS.replace("_string", "").split(), _cells(host), strict=True))
    known |= {"mem_free": _size(host["load"].get("mem")), "swap_free": _size(host["load"].get("swp"))}
    yield from (f"   hl:{name}={value}" for name, value in known.items() if value != "-")
    yield from (f"   hf:{label}=1" for label in host["labels"])
    yield from (f"   hc:{name}={use['total'] - use['used']}" for name, use in host["resources"].items())


def qhost(call: Invocation) -> int:
    options = Grammar("-F -xml", "-h").read_only_options(call.words)
    hosts = list(call.connection.items("/v1/hosts", hosts=options.get("-h")))
    nowhere: list[object] = ["-"] * 10
    if "-xml" in options:
        lines = ["<?xml version='1.0'?>", "<qhost>"]
        for name, cells in (("global", nowhere), *((host["name"], _cells(host)) for host in hosts)):
            lines.append(f" <host name='{xml_text(name)}'>")
            for column, cell in zip(_COLUMNS.split(), cells, strict=True):
                lines.append(f"   <hostvalue name='{column}'>{xml_text(cell)}</hostvalue>")
            lines.append(" </host>")
        show([*lines, "</qhost>"])
        return 0
    lines = [_HEADING, "-" * len(_HEADING), row(_WIDTHS, ("global", *nowhere))]
    for host in hosts:
        lines += [row(_WIDTHS, (host["name"], *_cells(host))), *(_resources(host) if "-F" in options else ())]
    show(lines)
    return 0


def qconf(call: Invocation) -> int:
    options = Grammar("-spl -sql", "-sp").read_only_options(call.words)
    if not options:
        raise invalid("give -sp NAME, -spl or -sql")
    for flag, path in (("-spl", "/v1/pes"), ("-sql", "/v1/queues")):
        if flag in options:
            show(sorted(item["name"] for item in call.connection.items(path)))
    if "-sp" in options:
        pe = next((pe for pe in call.connection.items("/v1/pes") if pe["name"] == options["-sp"]), None)
        if pe is None:
            raise Refusal("not_found", f"{quoted(options['-sp'])} is not a parallel environment")
        show(f"{key:<18} {value}" for key, value in _pe_settings(pe).items())
    return 0


def _pe_settings(pe: Json) -> Json:
    rule = pe["allocation_rule"]
    return {
        "pe_name": pe["name"],
        "slots": pe["slots"]["total"],
        "user_lists": " ".join(pe["users"] or ()) or "NONE",
        "xuser_lists": " ".join(pe["deny_users"]) or "NONE",
        "start_proc_args": pe["start_command"] or "NONE",
        "stop_proc_args": pe["stop_command"] or "NONE",
        "allocation_rule": rule if isinstance(rule, int) else f"${rule}",
        "control_slaves": str(pe["control_slaves"]).upper(),
        "job_is_first_task": str(pe["job_is_first_task"]).upper(),
        "urgency_slots": pe["urgency_slots"],
        "accounting_summary": str(pe["accounting_summary"]).upper(),
        "qsort_args": "NONE",
    }
