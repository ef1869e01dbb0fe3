"""The OpenAPI description, made from the routes' annotations and docstrings, and the fields' `Meta`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from rmgr import __version__
from rmgr.api.call import MAX_KEY_CHARS
from rmgr.api.routing import Route
from rmgr.model import views
from rmgr.model.errors import STATUS_BY_CODE

Json = dict[str, Any]
_SCHEMAS = "#/components/schemas/"
_INTRODUCTION = (
    "A batch system for machines that people also use. Sizes are bytes, durations seconds and times UTC. "
    "A reply to a change means that it is on disk, and a refused request changes nothing. "
    "A change with the header Rmgr-Deadline, in seconds since 1970, is refused once the master's clock is past it. "
    "A list in a query is separated by commas. On a daemon's local socket no token is needed."
)
_PROBLEMS = {
    400: "The request is wrong",
    401: "No valid token was given",
    403: "The caller may not do this",
    404: "Something that it names does not exist",
    409: "It cannot be done as things stand",
    413: "The body is too large",
    422: "The Idempotency-Key was used for another request",
    429: "A limit has been reached",
    503: "No master is serving; try again",
}
# By the path's segment before the parameter.
_PATH_PARAMETERS = {
    "hosts": ("The host's name, or its first label.", "node1"),
    "jobs": ("The job's id; 41.7 is an element of an array.", "1"),
    "queues": ("The queue's name.", "normal"),
    "reservations": ("The reservation's name.", "drivers"),
    "modes": ("The mode's name.", "benchmark"),
    "tasks": ("The task's id, or `main` for a job that was submitted with `attach`.", "main"),
    "steps": ("The step's number.", "0"),
    "ports": ("The port's number.", "8888"),
    "tunnels": ("What the master has told the host.", "0" * 32),
    "blobs": ("The SHA-256 of the blob, in lower-case hex.", "0" * 64),
    "kept": ("The file's id, from the listing.", "3f9a1c2e77b0d415-2"),
    "sessions": ("The session's id, or `-` for the one that makes the request.", "3f9a1c2e77b0d415"),
    "tokens": ("The token's id, which is not its secret.", "3f9a1c2e77b0"),
}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A repeat of the request with the same key is answered without being carried out again.",
    "schema": {"type": "string", "maxLength": MAX_KEY_CHARS},
}


def _schemas(kinds: list[Any]) -> tuple[dict[Any, Json], dict[str, Json]]:
    references, schemas = msgspec.json.schema_components(kinds, ref_template=_SCHEMAS + "{name}")
    schemas["Problem"]["properties"]["code"]["examples"] = list(STATUS_BY_CODE)
    return dict(zip(kinds, references, strict=True)), schemas


def _query_parameters(schema: Json) -> list[Json]:
    parameters = []
    for name, field in schema["properties"].items():
        # A query has no null: the parameter is left out.
        own = next((option for option in field.get("anyOf", ()) if option != {"type": "null"}), field)
        own = {key: value for key, value in own.items() if key != "description"}
        parameter = {"name": name, "in": "query", "required": name in schema["required"], "schema": own}
        parameters.append(parameter | {key: field[key] for key in field.keys() & {"description"}})
    return parameters


def _path_parameters(path: str) -> list[Json]:
    return [
        {"name": name, "in": "path", "required": True, "description": text, "example": example}
        | {"schema": {"type": "string", "minLength": 1}}
        for collection, name in re.findall(r"(\w+)/\{(\w+)\}", path)
        for text, example in (_PATH_PARAMETERS[collection],)
    ]


def _name(reference: Json) -> str:
    return str(reference["$ref"]).removeprefix(_SCHEMAS)


def _or_cut_to_fields(page: Json, schemas: dict[str, Json]) -> Json:
    """With `fields`, an item has only some of its properties."""
    whole = schemas[_name(page)]
    name = _name(whole["properties"]["items"]["items"])
    some = {"title": f"Part of a {name}", "type": "object", "properties": schemas[name]["properties"]}
    cut = {"properties": whole["properties"] | {"items": {"type": "array", "items": some}}}
    return {"anyOf": [page, whole | cut | {"title": f"A listing of {name}, cut to fields"}]}


def _operation(route: Route, references: dict[Any, Json], schemas: dict[str, Json]) -> Json:
    summary, _, description = (inspect.getdoc(route.handler) or "").partition("\n\n")
    parameters = _path_parameters(route.path)
    if route.query:
        parameters += _query_parameters(schemas[_name(references[route.query])])
    reply = references.get(route.reply, {"type": "string"} if route.media.startswith("text/") else {})
    if route.media == "text/event-stream":
        data = {
            "type": "string",
            "contentMediaType": "application/json",
            "contentSchema": references[views.Event],
        }
        reply = {"type": "object", "properties": {"id": reply, "event": reply, "data": data}}
    if any(parameter["name"] == "fields" for parameter in parameters):
        reply = _or_cut_to_fields(reply, schemas)
    changes = route.method != "GET"
    statuses = {400, 401, 403, 404, 409, 429, 503} | ({413, 422} if changes else set())
    responses: Json = {
        str(route.status): {"description": "Done.", "content": {route.media: {"schema": reply}}}
    }
    responses |= {str(status): {"$ref": f"#/components/responses/{status}"} for status in sorted(statuses)}
    if route.public:
        description += "\n\nNeeds no token where `anonymous_read` is set."
    operation = {
        "operationId": route.handler.__name__,
        "tags": [route.path.removeprefix("/v1").split("/")[1]],
        "summary": summary.removesuffix("."),
        "description": description.strip(),
        "parameters": parameters + [{"$ref": "#/components/parameters/IdempotencyKey"}] * changes,
        "responses": responses,
    }
    if route.body:
        operation["requestBody"] = {
            "required": bool(schemas[_name(references[route.body])]["required"]),
            "content": {"application/json": {"schema": references[route.body]}},
        }
    if route.takes:
        operation["requestBody"] = {
            "required": True,
            "content": {route.takes: {"schema": {"type": "string", "format": "binary"}}},
        }
    if route.open:
        operation["security"] = []
    return {key: value for key, value in operation.items() if value != ""}


def _problem(status: int) -> Json:
    codes = ", ".join(f"`{code}`" for code, own in STATUS_BY_CODE.items() if own == status)
    content = {"application/problem+json": {"schema": {"$ref": _SCHEMAS + "Problem"}}}
    return {"description": f"{_PROBLEMS[status]}. Codes: {codes}.", "content": content}


_HEALTH = {
    "operationId": "health",
    "tags": ["cluster"],
    "summary": "Whether this master serves",
    "security": [],
    "responses": {
        "200": {"description": "It does.", "content": {"application/json": {"schema": {"type": "object"}}}},
        "503": {"$ref": "#/components/responses/503"},
    },
}


def describe(routes: Sequence[Route]) -> Json:
    replies = [route.reply for route in routes if route.media == "application/json"]
    queries = [route.query for route in routes if route.query]
    kinds = [views.Problem, views.Event, *replies, *queries, *(route.body for route in routes if route.body)]
    references, schemas = _schemas(list(dict.fromkeys(kinds)))
    paths: Json = {"/healthz": {"get": _HEALTH}}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, references, schemas)
    for query in queries:
        schemas.pop(_name(references[query]), None)
    bearer = {"type": "http", "scheme": "bearer", "description": "A token from `rmgr token create`."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "rmgr", "version": __version__, "description": _INTRODUCTION},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "parameters": {"IdempotencyKey": _IDEMPOTENCY_KEY},
            "responses": {str(status): _problem(status) for status in _PROBLEMS},
            "securitySchemes": {"token": bearer},
        },
    }
