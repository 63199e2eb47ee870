"""The OpenAPI document at ``/openapi.json``, derived from ``routes`` and ``models``."""

from __future__ import annotations

from typing import Any

import msgspec

from envloom._http.server import models
from envloom._http.server.models import Model, Object
from envloom._http.server.routes import BATCH_PATH, BATCH_ROUTES, SERVER_ROUTES, Route
from envloom._http.wire.messages import JSON, TENSORS
from envloom._util.version import __version__

_ABOUT = (
    "Batches of reinforcement-learning environments. JSON is strict: a number that is not finite "
    'is the string "Infinity", "-Infinity" or "NaN". In safetensors, flags are U8, nested fields '
    "have dotted names such as obs.image, and what is no tensor is JSON text in the metadata."
)


def document(needs_token: bool) -> Object:
    name = _parameter("name", "path", "The batch's.")
    if_match = _parameter("If-Match", "header", "A reply's ETag: 412 if the batch has moved since.")
    key = _parameter("Idempotency-Key", "header", "The latest move, sent again, is not repeated.")
    paths: dict[str, Object] = {}
    used = [models.Error]
    for label, route in (SERVER_ROUTES | BATCH_ROUTES).items():
        path, operation = route.path, _operation(label, route)
        if label in BATCH_ROUTES:
            path = BATCH_PATH + path
            operation["parameters"] += [if_match] if route.method == "GET" else [if_match, key]
        shared = {"parameters": [name]} if path.startswith(BATCH_PATH) else {}
        paths.setdefault(path, shared)[route.method.lower()] = operation
        used += filter(None, (route.gives, route.takes))
    named = models.NAMED_TYPES
    schemas, structs = msgspec.json.schema_components(
        [*named.values(), *used], ref_template=models.SCHEMA_REF
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "envloom", "version": __version__, "description": _ABOUT},
        "security": [{"token": []}] if needs_token else [],
        "paths": paths,
        "components": {
            "schemas": dict(zip(named, schemas, strict=False)) | structs,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(label: str, route: Route) -> Object:
    done = {"description": "Done."} | ({} if route.status == 204 else _content(route.gives))
    refused = {"description": "Refused, or an env failed.", **_content(models.Error)}
    operation: Object = {
        "operationId": label,
        "summary": route.summary,
        "parameters": [
            # A list is written with commas between its items.
            {"name": name, "in": "query", "required": False, "explode": False, "schema": schema}
            for name, schema in models.member_schemas(route.query).items()
        ],
        "responses": {str(route.status): done, "default": refused},
    }
    if route.takes is not None:
        required = any(member.required for member in msgspec.structs.fields(route.takes))
        operation["requestBody"] = {"required": required, **_content(route.takes)}
    return operation


def _parameter(name: str, where: str, description: str) -> Object:
    schema = {"type": "string", "description": description}
    return {"name": name, "in": where, "required": where == "path", "schema": schema}


def _content(model: type[Model] | None) -> dict[str, Any]:
    """The media types of a body. With no model, it is a picture."""
    if model is None:
        return {"content": {media: {} for media in models.PICTURE_TYPES.values()}}
    content = {JSON: {"schema": {"$ref": models.SCHEMA_REF.format(name=model.__name__)}}}
    return {"content": content | ({TENSORS: {}} if model in (models.Step, models.Actions) else {})}
