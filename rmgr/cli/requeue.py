"""rmgr requeue."""

from __future__ import annotations

import os

from rmgr.cli.control import add_changes, changes_of, outcome
from rmgr.cli.matching import add_filters, jobs_counted, take_filters, warn_of_no_match
from rmgr.client.transport import Connection
from rmgr.frontend.arguments import Parser
from rmgr.frontend.output import printable, say, show_json, warn
from rmgr.model.limits import MAX_PAGE

_MOST_NAMED = 10


def run(argv: list[str]) -> int:
    parser = Parser(
        "requeue",
        "Run jobs again, ending them first if they run. They keep their dependencies.\n"
        "It takes the options of modify. Beside ids, --name and --queue are among those, and not filters.\n"
        "It exits with 1 if nothing of a job is repeated.",
        "rmgr requeue --failed --mem 8G 42",
    )
    add_filters(parser)
    parser.json_switch()
    parser.switch(
        "--failed", help="only what failed, here and further down the pipeline, and what that cancelled"
    )
    parser.switch("--ignore-dependency", help="drop the dependency, and run although it cannot hold")
    parser.switch("--from-start", help="drop the checkpoint that was saved")
    add_changes(parser, {"name": "--new-name", "queue": "--new-queue"})
    options = vars(parser.read(argv))
    ids, as_json = options.pop("ids"), options.pop("json")
    body = {name: options.pop(name) for name in ("failed", "ignore_dependency")}
    if options.pop("from_start"):
        body["from_start"] = True
    renames = {name: options.pop(f"new_{name}", None) for name in ("name", "queue")}
    if ids:
        renames = {name: options.pop(name) or new for name, new in renames.items()}
    matching = take_filters(parser, options, ids)
    if options := options | {name: new for name, new in renames.items() if new is not None}:
        body["changes"] = changes_of(parser, options)
    if ids == [os.environ.get("RMGR_JOB_ID")] and not any(body.values()):
        from rmgr.frontend.launcher import requeue_this_job

        job = requeue_this_job()
        show_json([job]) if as_json else say(outcome(job, "requeue", body))
        return 0
    connection, jobs, status = Connection(), [], 0
    pages: list[dict[str, object]] = [
        {"jobs": ids[start : start + MAX_PAGE]} for start in range(0, len(ids), MAX_PAGE)
    ]
    for which in pages or [{"matching": matching}]:
        result = connection.post("/v1/jobs/-/requeue", {**body, **which})
        jobs += result["items"]
        for job in result["items"] if not as_json else ():
            say(outcome(job, "requeue", body))
        if (more := result["count"] - len(result["items"])) and not as_json:
            say(f"{more} more jobs run again")
        if matching and result["count"] and not as_json:
            say(f"{jobs_counted(result['count'])} requeued")
        if matching and not (result["count"] or result["refused"]):
            warn_of_no_match(connection, matching, "requeue")
            status = 1
        for refused in result["refused"]:
            id, detail = refused["id"], printable(refused["detail"])
            warn(detail if id in detail else f"job {id}: {detail}")
            status = 1
        if result["count"] and (left := result["still_cancelled"]):
            warn(_still_cancelled(left, [job["id"] for job in result["items"]], body["failed"]))
    if as_json and jobs:
        show_json(jobs)
    return status


def _still_cancelled(left: list[str], named: list[str], failed: bool) -> str:
    listed = " ".join(left[:_MOST_NAMED]) + (" ..." if len(left) > _MOST_NAMED else "")
    advice = (
        f"another job that they depend on has failed too; see rmgr why {left[0]}"
        if failed
        else f"rmgr requeue --failed {named[0]} brings them back"
    )
    return f"these jobs stay cancelled by their dependency: {listed}; {advice}"
