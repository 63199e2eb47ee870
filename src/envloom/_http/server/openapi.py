"""The OpenAPI description, served at ``/openapi.json``."""

from __future__ import annotations

from typing import Any

from envloom._http.server.pictures import COLOURS, FORMATS, MOST_CHARACTERS
from envloom._http.server.schemas import SCHEMAS, Schema, ref, typed
from envloom._http.server.steps import ALL_FIELDS
from envloom._http.wire.messages import JSON, TENSORS
from envloom._util.version import __version__

_ABOUT = (
    "Batches of reinforcement-learning environments. JSON is strict: a number that is not finite "
    'is the string "Infinity", "-Infinity" or "NaN". In safetensors, flags are U8, nested fields '
    "have dotted names such as obs.image, and what is no tensor is JSON text in the metadata."
)
_SIDE = typed("integer", minimum=1, maximum=MOST_CHARACTERS)
_PARAMETERS: dict[str, tuple[str, Schema, str]] = {
    "name": ("path", typed("string"), "The batch's."),
    "fields": (
        "query",
        typed("string"),
        f"Some of {', '.join(ALL_FIELDS)}, with commas between them. By default, all but prev_obs "
        "and the last three.",
    ),
    "seq": (
        "query",
        typed("integer", minimum=1),
        "The step's number, from 1; a reset does not start the count over. The latest number "
        "again gets the same reply, and moves nothing. A reset takes a number if it is given one.",
    ),
    "tagged": ("query", typed("boolean"), "Keeps Python's types in infos, options and the like."),
    "env_ids": ("query", typed("string"), "Env ids, with commas between them; by default all."),
    "env_id": ("query", typed("integer", minimum=0, default=0), "The env to draw."),
    "format": ("query", {"enum": list(FORMATS)}, "By default as Accept says, or else png."),
    "colours": ("query", {"enum": list(COLOURS), "default": "true"}, "Of text."),
    "columns": ("query", _SIDE | {"default": 80}, "The room for text."),
    "rows": ("query", _SIDE | {"default": 24}, "The room for text."),
    "If-Match": ("header", typed("string"), "A reply's ETag: 412 if the batch has moved since."),
    "Idempotency-Key": ("header", typed("string"), "The latest move, sent again, is not repeated."),
}
_MOVE = "If-Match Idempotency-Key"


def document(needs_token: bool) -> dict[str, Any]:
    step, actions = _content("Step", TENSORS), _content("Actions", TENSORS)
    spec, batch = _content("Spec"), _content("Batch")
    picture: dict[str, Any] = {media: {} for media in FORMATS.values()}
    of_a_batch = {
        "": {
            "get": _operation("describe", "Describes a batch, and renews its lease.", batch),
            "put": _operation("swap", "Swaps in a new batch, if it can be built.", batch, spec),
            "delete": _operation("close", "Closes a batch."),
        },
        "/reset": {
            "post": _operation(
                "reset", "Starts episodes.", step, _content("Reset"), f"fields seq tagged {_MOVE}"
            )
        },
        "/step": {
            "post": _operation(
                "step", "Steps the running envs.", step, actions, f"fields seq tagged {_MOVE}"
            )
        },
        "/options": {
            "put": _operation(
                "set_options", "Sets reset options.", None, _content("Options"), f"tagged {_MOVE}"
            )
        },
        "/next_levels": {
            "put": _operation(
                "pin_levels", "Sets each env's next level.", None, _content("Levels"), _MOVE
            )
        },
        "/observe": {
            "get": _operation(
                "observe", "The latest rows.", step, None, "fields env_ids tagged If-Match"
            )
        },
        "/sample": {
            "get": _operation(
                "sample", "Random actions for the running envs.", actions, None, "tagged If-Match"
            )
        },
        "/render": {
            "get": _operation(
                "render",
                "An env's picture. The header Envloom-Shape gives height, width and 3.",
                picture,
                None,
                "env_id format colours columns rows If-Match",
            )
        },
        "/status": {
            "get": _operation(
                "status", "Where each env stands.", _content("Status"), None, "tagged If-Match"
            )
        },
    }
    paths: dict[str, Any] = {
        "/v1/health": {"get": _operation("health", "Does nothing.", _content("Health"))},
        "/v1/envs": {
            "get": _operation("list", "Lists the batches.", _content("Batches")),
            "post": _operation("make", "Makes a batch.", batch, spec, status="201"),
        },
    }
    for suffix, operations in of_a_batch.items():
        paths["/v1/envs/{name}" + suffix] = {"parameters": [_parameter("name")], **operations}
    return {
        "openapi": "3.1.0",
        "info": {"title": "envloom", "version": __version__, "description": _ABOUT},
        "security": [{"token": []}] if needs_token else [],
        "paths": paths,
        "components": {
            "schemas": SCHEMAS,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(
    name: str,
    summary: str,
    gives: Any = None,
    takes: Any = None,
    parameters: str = "",
    status: str = "200",
) -> dict[str, Any]:
    done = {"description": "Done.", **({"content": gives} if gives else {})}
    refused = {"description": "Refused, or an env failed.", "content": _content("Error")}
    return {
        "operationId": name,
        "summary": summary,
        "parameters": list(map(_parameter, parameters.split())),
        **({"requestBody": {"required": name != "reset", "content": takes}} if takes else {}),
        "responses": {status if gives else "204": done, "default": refused},
    }


def _parameter(name: str) -> dict[str, Any]:
    where, schema, description = _PARAMETERS[name]
    about = {"name": name, "in": where, "required": where == "path", "schema": schema}
    return about | {"description": description}


def _content(schema: str, *others: str) -> dict[str, Any]:
    return {JSON: {"schema": ref(schema)}, **{media: {} for media in others}}
