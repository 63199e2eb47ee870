"""The JSON Schemas of the bodies, for the OpenAPI description."""

from __future__ import annotations

from typing import Any

from envloom._http.server.config import MAX_NAME, RETURNS_KEPT
from envloom._http.server.steps import ALL_FIELDS
from envloom._http.wire.values import NON_FINITE

Schema = dict[str, Any]


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def typed(kind: str | list[str], description: str = "", **more: Any) -> Schema:
    return {"type": kind, **({"description": description} if description else {}), **more}


def list_of(items: Schema, description: str = "") -> Schema:
    return typed("array", description, items=items)


def record(required: dict[str, Schema], /, **optional: Schema) -> Schema:
    return {
        "type": "object",
        "properties": required | optional,
        "required": list(required),
        "additionalProperties": False,
    }


def _kind(name: str, /, **members: Schema) -> Schema:
    return record({"kind": {"const": name}, **members})


_INT, _BOOL, _TEXT = typed("integer"), typed("boolean"), typed("string")
_COUNT, _SEED = typed("integer", minimum=0), typed(["integer", "null"], minimum=0)
_ARRAY = {"shape": list_of(_COUNT), "dtype": typed("string", "NumPy's name, such as float32.")}
_BOUND = {**ref("Numbers"), "description": "One number if all are equal."}
_BATCH_OF = {
    "description": "One entry for each row. A dict space gives an object of such lists, and a "
    "tuple space a list of them, one for each part."
}
_ENV_IDS = list_of(_COUNT, "The envs that the call is about, in the order of its rows.")
_FIELDS = list_of({"enum": list(ALL_FIELDS)}, "As the query parameter.")
_SEQ = typed("integer", "As the query parameter.", minimum=1)
_OPTIONS = {
    "description": "They hold for all later resets; {} clears them. A list has one for each env.",
    "anyOf": [typed("object"), list_of(typed(["object", "null"]))],
}
_SEEDS = {
    "description": "Each env's seed is derived from one number; a list is used as given.",
    "anyOf": [_COUNT, list_of(_SEED)],
}
_SUMMARY = {
    "name": _TEXT,
    "instance": typed("string", "Changes when another batch is swapped in."),
    "id": _TEXT,
    "num_envs": _INT,
    "autoreset": _BOOL,
    "crashed": typed("boolean", "The batch's own process has died."),
    "seq": typed("integer", "Of the latest step; 0 before the first."),
    "env_steps": _INT,
    "episodes": _INT,
    "returns": list_of(ref("Number"), f"Of the last {RETURNS_KEPT} episodes, oldest first."),
    "lease": typed("number", "Seconds that the batch may lie idle."),
    "expires_in": typed("number"),
}
_FLAGS = ("terminated", "truncated", "done", "first", "episode_over", "fault")
_NUMBERS = ("reward", "reward64", "episode_return")
_INTEGERS = ("env_id", "episode_length", "level", "next_level", "flags")

SCHEMAS: dict[str, Schema] = {
    "Number": {"anyOf": [typed("number"), {"enum": list(NON_FINITE)}]},
    "Numbers": {"anyOf": [ref("Number"), _BOOL, list_of(ref("Numbers"))]},
    "Space": {
        "oneOf": [
            _kind("box", **_ARRAY, low=_BOUND, high=_BOUND),
            _kind("discrete", **_ARRAY, n=_INT, start=_INT),
            _kind("multi_discrete", **_ARRAY, nvec=ref("Numbers"), start=ref("Numbers")),
            _kind("multi_binary", **_ARRAY, n=ref("Numbers")),
            _kind(
                "dict",
                keys=list_of(typed(["string", "integer"]), "In order."),
                spaces=typed("object", additionalProperties=ref("Space")),
            ),
            _kind("tuple", spaces=list_of(ref("Space"))),
            _kind("one_of", spaces=list_of(ref("Space"))),
            _kind("sequence", space=ref("Space"), stack=_BOOL),
            _kind("graph", nodes=ref("Space"), edges={"anyOf": [ref("Space"), typed("null")]}),
            _kind("text", min_length=_INT, max_length=_INT, charset=_TEXT),
            _kind("opaque", name=_TEXT),
        ]
    },
    "Spec": record(
        {"id": typed("string", "An env's name, such as CartPole-v1 or atari/Pong.")},
        name=typed("string", "By default a new one.", maxLength=MAX_NAME, pattern="^[^/]+$"),
        num_envs=typed("integer", minimum=1, default=1),
        seed=_SEEDS,
        autoreset=typed("boolean", default=True),
        levels={"anyOf": [list_of(_COUNT), record({"stop": _INT}, start=_INT, step=_INT)]},
        env_kwargs=typed("object", "None may name a file or a module."),
    ),
    "Batches": record({"envs": list_of(record(_SUMMARY))}),
    "Batch": record(
        _SUMMARY
        | {"observation_space": ref("Space"), "action_space": ref("Space")}
        | {"settings": typed("object", "Those in effect: back end, time limit, levels.")}
    ),
    "Status": record(
        {
            "instance": _TEXT,
            "seq": _INT,
            "started": list_of(_COUNT, "The envs that have been reset, since any fault."),
            "running": list_of(_COUNT, "The envs that await an action."),
            "seeds": list_of(_SEED, "Each env's latest."),
            "next_seeds": list_of(_SEED, "What a reset with no seed would use."),
            "options": list_of(typed("object")),
            "pids": list_of(_INT, "The batch's own process, then its workers."),
        }
    ),
    "Reset": record({}, seed=_SEEDS, options=_OPTIONS, env_ids=_ENV_IDS, seq=_SEQ, fields=_FIELDS),
    "Actions": record({"actions": _BATCH_OF}, env_ids=_ENV_IDS, seq=_SEQ, fields=_FIELDS),
    "Options": record({"options": _OPTIONS}, env_ids=_ENV_IDS),
    "Levels": record({"levels": list_of(_COUNT)}, env_ids=_ENV_IDS),
    "Step": record(
        {},
        **dict.fromkeys(("prev_obs", "action", "obs"), _BATCH_OF),
        final_obs={"description": "As obs, but with the done rows only."},
        info=list_of(typed("object")),
        final_info=list_of(typed("object"), "Of the done rows only."),
        **dict.fromkeys(_FLAGS, list_of(_BOOL)),
        **dict.fromkeys(_NUMBERS, list_of(ref("Number"))),
        **dict.fromkeys(_INTEGERS, list_of(_INT)),
    ),
    "Health": record({}),
    "Error": record(
        {
            "error": record(
                {"code": _TEXT, "message": _TEXT},
                env_id=_INT,
                cause=_TEXT,
                traceback=_TEXT,
                next_seq=_INT,
            )
        }
    ),
}
