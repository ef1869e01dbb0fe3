"""The routes for a job's steps."""

from __future__ import annotations

from collections.abc import Sequence

from rmgr.client.messages import path_of
from rmgr.client.steps import Steps, fetch, fetch_all, route
from rmgr.model.steps import Step, StepRequest, StepResult
from rmgr.model.views import Page


class StepRoutes:
    @route
    def steps(self, jobs: str | Sequence[str]) -> Steps[list[Step]]:
        return fetch_all(Page[Step], "/v1/steps", jobs=jobs)

    @route
    def begin_step(self, job: str, request: StepRequest, *, wait: float | None = None) -> Steps[Step]:
        """Books a share of the job's hosts until `end_step`. It starts nothing."""
        return fetch(Step, "POST", path_of("jobs", job, "steps"), request, wait=wait)

    @route
    def end_step(self, job: str, step: int, result: StepResult) -> Steps[Step]:
        return fetch(Step, "POST", path_of("jobs", job, "steps", str(step), "end"), result)

    @route
    def kill_step(self, job: str, step: int, *, signal: int | None = None) -> Steps[Step]:
        return fetch(Step, "POST", path_of("jobs", job, "steps", str(step), "kill"), {"signal": signal})
