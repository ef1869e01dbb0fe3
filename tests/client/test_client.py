import asyncio
import inspect

import pytest

import rmgr.client
from rmgr.client import AsyncClient, Client, JobChanges, JobRequest, Refusal, TaskRequest
from rmgr.model import usageviews, views
from tests.client.scripted import DROP, event_stream, host, job, log, page, problem, view

RESULT = view(views.HostsResult)
JOB_ACTIONS = ("kill", "suspend", "resume", "hold", "release", "requeue")
# Method, its arguments, its route, the reply.
ROUTES = [
    ("cluster", (), "GET /v1/cluster", view(views.Cluster)),
    ("check_health", (), "GET /healthz", {}),
    ("hosts", (), "GET /v1/hosts", page([host()])),
    ("load", (), "GET /v1/load", page([view(views.HostLoad)])),
    ("host", ("a",), "GET /v1/hosts/a", host()),
    ("query", ("a", ["ut"]), "GET /v1/hosts/a/query", page([view(views.Answer)])),
    *((name, ("a",), f"POST /v1/hosts/-/{name}", RESULT) for name in ("lock", "unlock")),
    *((f"{name}_hosts", ("a",), f"POST /v1/hosts/-/{name}", RESULT) for name in ("close", "open", "remove")),
    ("modes", (), "GET /v1/modes", page([view(views.Mode)])),
    ("revoke_mode", ("a", "m"), "POST /v1/hosts/a/modes/m/revoke", view(views.Mode)),
    ("jobs", (), "GET /v1/jobs", page([job()])),
    ("job", ("1",), "GET /v1/jobs/1", job()),
    ("modify", ("1", JobChanges(priority=0)), "PATCH /v1/jobs/1", job()),
    ("why", ("1",), "GET /v1/jobs/1/why", view(views.Why)),
    ("stats", ("1",), "GET /v1/jobs/1/stats", view(usageviews.Stats)),
    ("environment", ("1",), "GET /v1/jobs/1/environment", view(views.Environment)),
    *((name, ("1",), f"POST /v1/jobs/1/{name}", job()) for name in JOB_ACTIONS),
    ("start_urgent", ("1",), "POST /v1/jobs/1/start", job()),
    ("start_task", ("1", TaskRequest("a", ["true"])), "POST /v1/jobs/1/tasks", view(views.Task)),
    ("task_output", ("1", "t"), "GET /v1/jobs/1/tasks/t/output", view(views.TaskOutput)),
    ("task_input", ("1", "t", 1, b"x"), "POST /v1/jobs/1/tasks/t/input", view(views.InputTaken)),
    ("control_task", ("1", "t"), "POST /v1/jobs/1/tasks/t/control", view(views.Task)),
    ("attempts", (), "GET /v1/attempts", page([view(usageviews.Attempt)])),
    ("usage", (), "GET /v1/usage", page([view(usageviews.Usage)])),
    ("queues", (), "GET /v1/queues", page([view(views.Queue)])),
    ("queue", ("q",), "GET /v1/queues/q", view(views.Queue)),
    ("change_queue", ("q",), "PATCH /v1/queues/q", view(views.Queue)),
    ("pes", (), "GET /v1/pes", page([view(views.Pe)])),
    ("tokens", (), "GET /v1/tokens", page([view(views.Token)])),
    ("create_token", ("ada",), "POST /v1/tokens", view(views.Token)),
    ("create_join_token", (), "POST /v1/join-tokens", view(views.Token)),
    ("revoke_token", ("t",), "DELETE /v1/tokens/t", view(views.Token)),
    ("dashboard_sessions", (), "GET /v1/dashboard/sessions", page([view(views.SignIn)])),
    ("revoke_dashboard_session", ("s",), "DELETE /v1/dashboard/sessions/s", view(views.SignIn)),
    ("kept_files", ("1",), "GET /v1/jobs/1/kept", page([view(views.KeptFile)])),
    ("config", (), "GET /v1/config", view(views.Configuration)),
    ("reload_config", (), "POST /v1/config/reload", view(views.Configuration)),
]


@pytest.fixture(params=[Client, AsyncClient])
async def call(request, master):
    """Calls a method of either client."""
    client = request.param()

    async def call(name, *args, **kwargs):
        result = getattr(client, name)(*args, **kwargs)
        if inspect.isasyncgen(result):
            return [item async for item in result]
        if inspect.isgenerator(result):
            return list(result)
        return await result if request.param is AsyncClient else result

    yield call
    await call("close")


async def test_each_method_takes_its_route_and_returns_its_type(master, call):
    for name, args, route, reply in ROUTES:
        master.on(route, reply)
        result = await call(name, *args)
        assert len(master.requests(route)) == 1
        if name != "check_health":
            returned = type(result[0] if isinstance(result, list) else result)
            assert getattr(rmgr.client, returned.__name__) is returned


async def test_listings_page_by_themselves(master, call):
    master.on("GET /v1/jobs", page([job("1")], "c"), page([job("2")]))
    assert [each.id for each in await call("jobs", state=["done", "failed"], all=True)] == ["1", "2"]
    assert master.seen[1].query == {"state": "done,failed", "all": "true", "cursor": "c"}


async def test_a_submission_is_retried_with_its_key(master, call):
    master.on("POST /v1/jobs", DROP, job("7"))
    assert (await call("submit", JobRequest(command=["true"]), key="mine")).id == "7"
    assert [(x.headers["Idempotency-Key"], x.body) for x in master.seen] == [
        ("mine", {"command": ["true"]})
    ] * 2


async def test_wait_goes_on_through_a_suspension_and_times_out(master, call):
    master.on("GET /v1/jobs/1", job(state="suspended"), problem("not_leader"), job(state="done"), job())
    assert (await call("wait", "1")).exit_code == 0
    with pytest.raises(TimeoutError):
        await call("wait", "1", timeout=0)


async def test_logs_are_joined(master, call):
    master.on("GET /v1/jobs/1/logs", log(b"ab", 2, 3), log(b"c", 3, 3))
    assert await call("logs", "1") == b"abc"


async def test_events_go_on_after_a_break(master, call):
    master.on("GET /v1/events", event_stream("1", "2", whole=False), event_stream("3"))
    assert [event.id for event in await call("events", follow=False)] == ["1", "2", "3"]
    assert master.seen[1].query == {"after": "2", "follow": "false"}


async def test_refusals_carry_their_code(call):
    with pytest.raises(Refusal) as caught:
        await call("job", "9")
    assert (caught.value.code, caught.value.status) == ("not_found", 404)


async def test_async_calls_overlap(master):
    master.on("GET /v1/jobs/1", master.after("POST /v1/jobs/1/kill", job(state="cancelled")))
    master.on("POST /v1/jobs/1/kill", master.after("GET /v1/jobs/1", job(state="running")))
    async with AsyncClient() as client:
        ended, _ = await asyncio.gather(client.wait("1"), client.kill("1"))
    assert ended.state == "cancelled"


def test_every_public_name_loads():
    assert all(getattr(rmgr.client, name) for name in rmgr.client.__all__)
