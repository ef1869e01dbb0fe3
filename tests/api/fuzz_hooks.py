"""Keeps schemathesis from waiting for what cannot happen or destroying what it needs, and leads it deeper."""

import contextlib
import os
import random

import schemathesis

HOST, QUEUE, JOBS = "node1", "normal", ("1", "2", "2.2")
chance = random.Random(1)


def _aim_at_what_exists(case):
    """Random names match nothing, and of thirty random fields one is always refused."""
    names, body = case.path_parameters or {}, case.body
    if "name" in names:
        names["name"] = QUEUE if case.path.startswith("/v1/queues") else HOST
    if case.path.startswith("/v1/jobs/"):
        names["id"] = chance.choice(JOBS)
    if isinstance(body, dict) and case.path in ("/v1/jobs", "/v1/jobs/{id}"):
        few = {key: body[key] for key in chance.sample(sorted(body), min(len(body), 2))}
        case.body = {"command": ["true"]} | few if case.method == "POST" else few
    elif isinstance(body, dict) and case.path.startswith("/v1/hosts/-/"):
        body["hosts"] = HOST


@schemathesis.hook
def before_call(context, case, kwargs):
    valid = case.meta and case.meta.generation.mode.is_positive and case.meta.phase.name == "fuzzing"
    if valid and chance.random() < 0.7:
        _aim_at_what_exists(case)
    query, names = case.query if isinstance(case.query, dict) else {}, case.path_parameters or {}
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        if 0 < float(query["wait"]) <= 300:
            query["wait"] = 0.001
    if case.path == "/v1/events" and str(query.get("follow", True)).lower() in ("true", "1"):
        case.query = query | {"follow": "false"}
    if names.get("id") == os.environ["OWN_TOKEN_ID"]:
        names["id"] = "0" * 12
    if (case.method, case.path, names.get("name")) == ("DELETE", "/v1/hosts/{name}", HOST):
        names["name"] = "node2"
    if case.path == "/v1/hosts/-/remove" and isinstance(case.body, dict) and case.body.get("hosts") == HOST:
        case.body["hosts"] = "node2"
