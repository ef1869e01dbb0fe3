"""pbsnodes."""

from __future__ import annotations

import json

from rmgr.client.messages import path_of
from rmgr.compat.columns import row, show
from rmgr.compat.invocation import Invocation
from rmgr.compat.options import Grammar
from rmgr.compat.pbs import SERVER
from rmgr.compat.pbs.qstat import attribute_lines
from rmgr.frontend.output import write
from rmgr.model.errors import invalid, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

_STATES = {
    "unavail": "down",
    "unreach": "down",
    "locked": "offline",
    "closed": "offline",
    "reserved": "reserve",
    "busy": "busy",
}
_LISTS = {
    "all": ("free", "job-exclusive", "busy", "offline", "down"),
    "up": ("free", "job-exclusive", "busy"),
    "active": ("job-exclusive", "busy"),
    **{state: (state,) for state in ("free", "job-exclusive", "busy", "offline", "down")},
}


def pbsnodes(call: Invocation) -> int:
    options, names = Grammar("-a -l -o -c -r -v", "-N -C -F", attached="-F").read_all(call.words)
    if options.get("-F", "json").lower() != "json":
        raise invalid(f"-F takes json, not {quoted(options['-F'])}")
    if options.keys() & {"-o", "-c", "-r"}:
        if not names:
            raise invalid("name the nodes")
        closing = "-o" in options
        body = {"hosts": ",".join(names), "reason": options.get("-N", options.get("-C")) if closing else None}
        call.connection.post(path_of("hosts", "-", "close" if closing else "open"), body)
        return 0
    if options.keys() & {"-N", "-C"}:
        raise invalid("a note is given with -o")
    listed = _LISTS[names.pop(0)] if "-l" in options and names and names[0] in _LISTS else ("offline", "down")
    hosts = call.connection.items("/v1/hosts", hosts=",".join(names) or None)
    nodes = {host["name"]: _attributes(host) for host in hosts}
    if "-l" in options:
        show(row((-21, -1), (name, node["state"])) for name, node in nodes.items() if node["state"] in listed)
    elif "-F" in options:
        write(json.dumps({"pbs_server": SERVER, "nodes": nodes}, indent=4))
    else:
        show(line for name, node in nodes.items() for line in (name, *attribute_lines(node, " " * 5), ""))
    return 0


def _amounts(host: Json, side: str) -> Json:
    amounts = {
        "ncpus": host["slots"][side],
        "mem": f"{host['mem'][side] // 1024}kb",
        "ngpus": host["gpus"][side],
    }
    return amounts | {name: use[side] for name, use in host["resources"].items()}


def _attributes(host: Json) -> Json:
    full = host["slots"]["used"] >= host["slots"]["total"]
    ids = (job_id.replace(".", "[") + "]" * ("." in job_id) for job_id in host["jobs"])
    attributes = {
        "state": _STATES.get(host["status"], "job-exclusive" if full else "free"),
        "np": host["slots"]["total"],
        "properties": ",".join(host["labels"]),
        "ntype": "cluster",
        "jobs": ",".join(f"{place}/{job_id}.{SERVER}" for place, job_id in enumerate(ids)),
        "resources_available": _amounts(host, "total"),
        "resources_assigned": _amounts(host, "used"),
        "note": "; ".join(reason["text"] for reason in host["reasons"]),
    }
    return {name: value for name, value in attributes.items() if value != ""}
