"""The shape of every query and body, as msgspec models.

``requests`` checks what a client sends against these, and ``openapi`` publishes them. So class
names and descriptions are part of the API. A description is also quoted to a client that has got
that member wrong.
"""

import functools
import operator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from envloom._data.step import DICT_KEYS, FIELDS
from envloom._http.server.config import MAX_NAME, RETURNS_KEPT
from envloom._http.wire.messages import Reply, to_json

# The fields that a reply can have besides those of a Step, and the column of Rows that holds each:
# all flags in one byte, the reward before it is rounded, and the level of `obs`.
EXTRA_FIELDS = {"flags": "flags", "reward64": "reward", "next_level": "level"}
ALL_FIELDS = (*FIELDS, "action_mask", *EXTRA_FIELDS)
DEFAULT_FIELDS = tuple(name for name in DICT_KEYS if name != "prev_obs")  # the client has had that
# With several agents, each field can also be had of those that must act, under this prefix.
RUNNING = "running."
AGENT_FIELDS = ("agent_id", "agent", "acted", "env_done", "state", "final_state")
_OF_A_GROUP = (*ALL_FIELDS, *AGENT_FIELDS)
GROUP_FIELDS = (*_OF_A_GROUP, *(RUNNING + name for name in _OF_A_GROUP))
_TO_ACT = ("env_id", "agent_id", "agent", "obs", "info", "first", "action_mask")
DEFAULT_GROUP_FIELDS = (*DEFAULT_FIELDS, *AGENT_FIELDS[:4], *(RUNNING + name for name in _TO_ACT))
PICTURE_TYPES = {"png": "image/png", "rgb": "application/octet-stream", "text": "text/plain"}
SCHEMA_REF = "#/components/schemas/{name}"


def _about(description: str) -> Meta:
    return Meta(description=description)


def _ref(name: str) -> Meta:
    """Points to one of ``NAMED_TYPES``."""
    return Meta(extra_json_schema={"$ref": SCHEMA_REF.format(name=name)})


Count = Annotated[int, Meta(ge=0)]
Object = dict[str, Any]
Number = Annotated[Any, _ref("Number")]
Numbers = Annotated[Any, _ref("Numbers")]
Space = Annotated[Any, _ref("Space")]
_PER_ROW = (
    "One entry for each row. A dict space gives an object of such lists, and a tuple space a list "
    "of them, one for each part."
)
PerRow = Annotated[Any, _about(_PER_ROW)]
EnvIds = Annotated[
    list[Count] | Count | None,
    _about("The envs that the call is about, in the order of its rows."),
]
Seeds = Annotated[
    Count | list[Count | None] | None,
    _about("Each env's seed is derived from one number; a list is used as given."),
]
EnvOptions = Annotated[
    Object | list[Object | None] | None,
    _about("They hold for all later resets; {} clears them. A list has one for each env."),
]
Fields = Annotated[
    Annotated[list[Literal[GROUP_FIELDS]], Meta(min_length=1, max_length=250)] | None,  # type: ignore[valid-type]
    _about(
        f"Some of {', '.join(ALL_FIELDS)}. By default, {', '.join(DEFAULT_FIELDS)}. With several "
        f"agents, also {', '.join(AGENT_FIELDS)}, and any of these after `{RUNNING}`."
    ),
]
Packets = Annotated[
    bool | None,
    _about(
        "For envloom.connect: steps and actions of several agents are packed, a row for each env."
    ),
]
Agents = list[str | int]
Seq = Annotated[
    Annotated[int, Meta(ge=1, le=2**63 - 1)] | None,
    _about(
        "The step's number, from 1; a reset does not start the count over. The latest number "
        "again gets the same reply, and moves nothing. A reset takes a number if it is given one."
    ),
]
TextRoom = Annotated[int, Meta(ge=1, le=500, description="The room for text, in characters.")]


class Model(Struct, forbid_unknown_fields=True):
    pass


# Queries.


class TaggedQuery(Model):
    tagged: Annotated[bool | None, _about("If true, infos and options keep Python's types.")] = None


class MoveQuery(TaggedQuery):
    fields: Fields = None
    seq: Seq = None
    packets: Packets = None


class ObserveQuery(TaggedQuery):
    fields: Fields = None
    packets: Packets = None
    env_ids: EnvIds = None


class RenderQuery(Model):
    env_id: Annotated[Count, _about("The env to draw.")] = 0
    format: Annotated[
        Literal["png", "rgb", "text"] | None,
        _about("png, rgb or text. By default as Accept says, or else png."),
    ] = None
    colours: Annotated[Literal["true", "256", "none"], _about("For text: true, 256, none.")] = (
        "true"
    )
    columns: TextRoom = 80
    rows: TextRoom = 24


# Bodies of requests.


class LevelRange(Model):
    stop: int
    start: int = 0
    step: int = 1


class Spec(Model):
    """What to build: the arguments of make_vec or make_multi, and a name for the batch."""

    id: Annotated[
        str, Meta(min_length=1, max_length=200), _about("An env's name, such as CartPole-v1.")
    ]
    name: Annotated[
        Annotated[str, Meta(max_length=MAX_NAME, pattern="^[^/]+$")] | None,
        _about(f"1 to {MAX_NAME} printable characters with no slash. By default a new name."),
    ] = None
    num_envs: Annotated[int, Meta(ge=1)] = 1
    seed: Seeds = None
    autoreset: bool = True
    levels: Annotated[
        list[Count] | LevelRange | None, _about('A list, or a range such as {"stop": 200}.')
    ] = None
    env_kwargs: Annotated[
        Object | None, _about("For the env. It must not name a file or a module.")
    ] = None
    groups: Annotated[
        dict[str, Agents] | None, _about("With several agents: those of each group, by name.")
    ] = None
    state: Annotated[
        bool | None, _about("With several agents: if false, the env's state() is never called.")
    ] = None

    def __post_init__(self) -> None:
        if self.name is not None and (not self.name.isprintable() or self.name in (".", "..")):
            raise ValueError(f'name must be printable, and not "." or "..", got {self.name!r}')
        if isinstance(self.levels, LevelRange) and self.levels.step == 0:
            raise ValueError("the step of a range of levels must not be 0")

    def level_sequence(self) -> list[int] | range | None:
        """``levels`` as ``make_vec`` takes it."""
        if isinstance(self.levels, LevelRange):
            return range(self.levels.start, self.levels.stop, self.levels.step)
        return self.levels


class Move(Model, kw_only=True):
    """What a step and a reset both take. ``seq`` and ``fields`` override those in the query."""

    env_ids: EnvIds = None
    seq: Seq = None
    fields: Fields = None


class Reset(Move):
    seed: Seeds = None
    options: EnvOptions = None


class Actions(Move):
    # The batch's action space decides its form: see ``ActionReader``.
    actions: Annotated[
        Any, _about(f"{_PER_ROW} With several agents, an object with that for each group.")
    ]


class Options(Model):
    options: EnvOptions
    env_ids: EnvIds = None


class Levels(Model):
    levels: Annotated[list[Count], _about("One for each env's next episode.")]
    env_ids: EnvIds = None


class Chosen(Model):
    env_ids: EnvIds = None


class Restore(Move):
    snapshots: Annotated[list[str] | str, _about("One for each env, or a single one for all.")]
    reseed: Seeds = None


# Bodies of replies.


class Snapshots(Model):
    snapshots: Annotated[list[str], _about("One for each env. Only this server can read them.")]
    by_replay: Annotated[list[bool], _about("Whether its restore replays the episode.")]


class Health(Model):
    pass


class BatchSummary(Model):
    name: str
    instance: Annotated[str, _about("Changes when another batch is swapped in.")]
    id: str
    num_envs: int
    autoreset: bool
    crashed: Annotated[bool, _about("The batch's own process has died.")]
    seq: Annotated[int, _about("Of the latest step; 0 before the first.")]
    env_steps: int
    episodes: int
    returns: Annotated[list[Number], _about(f"Of the last {RETURNS_KEPT} episodes, oldest first.")]
    lease: Annotated[float, _about("Seconds that the batch may lie idle.")]
    expires_in: float


class Batch(BatchSummary):
    observation_space: Space
    action_space: Space
    settings: Annotated[Object, _about("Those in effect: back end, time limit, levels.")]
    groups: Annotated[
        dict[str, list[Any]] | UnsetType,
        _about("With several agents: those of each group. Both spaces are then dicts by group."),
    ] = UNSET
    state_space: Annotated[
        Any, _ref("Space"), _about("With several agents: that of state(), if the env declares one.")
    ] = UNSET


class Batches(Model):
    envs: list[BatchSummary]


class Status(Model):
    instance: str
    seq: int
    started: Annotated[list[Count], _about("The envs that have been reset, since any fault.")]
    running: Annotated[list[Count], _about("The envs that await an action.")]
    seeds: Annotated[list[Count | None], _about("Each env's latest.")]
    next_seeds: Annotated[list[Count | None], _about("What a reset with no seed would use.")]
    options: list[Object]
    pids: Annotated[list[int], _about("The batch's own process, then its workers.")]
    packet_keys: Annotated[
        list[tuple[str, list[Any]]] | UnsetType,
        _about("For envloom.connect: each group's key in a packet, and its agents."),
    ] = UNSET


# The rest only describe. A step's fields are the client's choice, and errors and spaces are written
# by `wire`, which `connect` imports without msgspec. The tests hold real replies to these models.


def _model(name: str, required: Object, optional: Object, **config: Any) -> Any:
    absent = [(key, kind, UNSET) for key, kind in optional.items()]
    return msgspec.defstruct(name, [*required.items(), *absent], bases=(Model,), **config)


def _space(kind: str, /, **members: Any) -> Any:
    return _model(f"{kind.title().replace('_', '')}Space", members, {}, tag=kind, tag_field="kind")


_ARRAY = {"shape": list[Count], "dtype": Annotated[str, _about("NumPy's name, such as float32.")]}
_BOUND = Annotated[Numbers, _about("One number if all are equal.")]
_SPACE_OR_NULL = {"anyOf": [{"$ref": SCHEMA_REF.format(name="Space")}, {"type": "null"}]}
_SPACES = [
    _space("box", **_ARRAY, low=_BOUND, high=_BOUND),
    _space("discrete", **_ARRAY, n=int, start=int),
    _space("multi_discrete", **_ARRAY, nvec=Numbers, start=Numbers),
    _space("multi_binary", **_ARRAY, n=Numbers),
    _space("dict", keys=Annotated[list[str | int], _about("In order.")], spaces=dict[str, Space]),
    _space("tuple", spaces=list[Space]),
    _space("one_of", spaces=list[Space]),
    _space("sequence", space=Space, stack=bool),
    _space("graph", nodes=Space, edges=Annotated[Any, Meta(extra_json_schema=_SPACE_OR_NULL)]),
    _space("text", min_length=int, max_length=int, charset=str),
    _space("opaque", name=str),
]
_FLAGS = ("terminated", "truncated", "done", "first", "episode_over", "fault")
_STEP_FIELDS = {
    **dict.fromkeys(("prev_obs", "action", "obs"), PerRow),
    "final_obs": Annotated[Any, _about("As obs, but with the done rows only.")],
    "info": list[Object],
    "action_mask": Annotated[list[Numbers] | None, _about("For obs, or null if there is none.")],
    "final_info": Annotated[list[Object], _about("Of the done rows only.")],
    **dict.fromkeys(_FLAGS, list[bool]),
    **dict.fromkeys(("reward", "reward64", "episode_return"), list[Number]),
    **dict.fromkeys(("env_id", "episode_length", "level", "next_level", "flags"), list[int]),
}
_AGENT_FIELDS = {
    **_STEP_FIELDS,
    "agent_id": list[int],
    "agent": list[Any],
    **dict.fromkeys(("acted", "env_done"), list[bool]),
    "state": Annotated[Any, _about("The env's state() for each row, or null if it has none.")],
    "final_state": Annotated[Any, _about("As state, but with the done rows only.")],
}
_DETAILS = {"env_id": int, "cause": str, "traceback": str, "next_seq": int}

_RUNNING = Annotated[_model("Running", {}, _AGENT_FIELDS), _about("The agents that must act now.")]  # type: ignore[valid-type]
_GROUP = _model("AgentStep", {}, _AGENT_FIELDS | {"running": _RUNNING})
_GROUPS = Annotated[dict[str, _GROUP], _about("With several agents, the only member.")]  # type: ignore[valid-type]
Step = _model("Step", {}, _STEP_FIELDS | {"groups": _GROUPS})
Error = _model("Error", {"error": _model("Reason", {"code": str, "message": str}, _DETAILS)}, {})

# msgspec names only Structs in a schema. These types are recursive or much used, so they get names.
NAMED_TYPES = {
    "Number": float | Literal["Infinity", "-Infinity", "NaN"],
    "Numbers": float | Literal["Infinity", "-Infinity", "NaN"] | bool | list[Numbers],
    "Space": functools.reduce(operator.or_, _SPACES),
}


@functools.cache
def member_schemas(model: type[Model]) -> dict[str, Object]:
    """The JSON Schema of each of a model's members."""
    members: dict[str, Object] = msgspec.json.schema(model)["$defs"][model.__name__]["properties"]
    return members


def to_reply(model: Model, status: int = 200) -> Reply:
    return Reply(status, to_json(msgspec.to_builtins(model)))
