"""Routes for limits and projects."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta

from rmgr.api.call import Call, Paging
from rmgr.api.routing import Routes
from rmgr.core.state.facts import State
from rmgr.core.state.fairshare import accounts_of
from rmgr.core.state.limits import Limit
from rmgr.model import views
from rmgr.model.errors import Refusal, nearest, quoted
from rmgr.model.kinds import Name
from rmgr.model.views import Page
from rmgr.system.accounts import LookupFailed

routes = Routes()
_SCOPES: dict[str, Literal["user", "project"]] = {"user": "user", "project": "project"}


class LimitsQuery(Paging):
    user: Annotated[
        Name | None,
        Meta(
            description="Those that bear on this user's jobs. `*`: on all who have jobs. null: the caller's."
        ),
    ] = None
    project: Annotated[Name | None, Meta(description="This project's, and with no `user` only those.")] = None


def _limit_view(state: State, limit: Limit) -> views.Limit:
    what, scope, name, *user = limit.pool
    return views.Limit(
        scope=_SCOPES.get(scope, "queue"),
        name=name,
        user=user[0] if user else None,
        what="running" if what == "jobs" else what,
        limit=limit.most,
        used=state.pools.get(limit.pool, 0),
        setting=limit.setting,
    )


async def _groups_of(call: Call, user: str) -> frozenset[str]:
    try:
        return await call.master.accounts.groups(user) or call.state.groups.get(user, frozenset())
    except LookupFailed as failure:
        raise Refusal("lookup_failed", str(failure)) from None


@routes.add("GET", "/v1/limits", dashboard=True)
async def list_limits(call: Call, query: LimitsQuery) -> Page[views.Limit]:
    """List the limits that apply, with how much of each is in use."""
    user = query.user or (None if query.project else call.caller.user)
    users = {user: await _groups_of(call, user)} if user and user != "*" else {}
    state = call.state
    table, known = state.compiled.limits, state.compiled.config.projects
    if query.project and query.project not in known:
        raise Refusal(
            "not_found", f"there is no project {quoted(query.project)}{nearest(query.project, known)}"
        )
    if user == "*":
        busy = sorted(name for name, held in state.holdings.items() if held.jobs)
        users = {name: state.groups.get(name, frozenset()) for name in busy}
    projects = [query.project] if query.project else list(known)
    if not query.project and user != "*":
        projects = [project for name, groups in users.items() for project in table.projects_of(name, groups)]
    limits = [limit for name, groups in users.items() for limit in table.of_user(name, groups)]
    limits += [limit for project in projects for limit in table.of_project(project)]
    for queue in state.queues if user else ():
        limits += [limit for name in (None, *users) for limit in table.of_queue(queue, name)]
    page = call.page_of(list(dict.fromkeys(limits)), query)
    return call.page([_limit_view(state, limit) for limit in page.items], page.next)


@routes.add("GET", "/v1/projects", dashboard=True)
async def list_projects(call: Call, query: Paging) -> Page[views.Project]:
    """List projects, with what their jobs hold."""
    state = call.state

    def used(what: str, name: str) -> int:
        return state.pools.get((what, "project", name), 0)

    projects = [
        views.Project(
            name=name,
            description=project.description,
            members=list(project.members),
            share=project.share,
            recent_slot_seconds=round(state.share(accounts_of("", name)[0]).slot_seconds, 3),
            running=used("jobs", name),
            pending=used("pending", name),
            slots=used("slots", name),
            mem=used("mem", name),
            gpus=used("gpus", name),
        )
        for name, project in state.compiled.config.projects.items()
    ]
    return call.page_of(projects, query)
