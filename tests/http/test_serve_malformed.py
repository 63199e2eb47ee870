"""Seeded property tests: a request is either carried out as documented, or moves nothing."""

import functools
import json
import urllib.parse

import jsonschema
import numpy as np
import pytest
import safetensors.numpy
from conformance import SPACES
from envs import Sampler
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from oracle import same
from serving import TENSORS

from envloom._data.space_json import decode_space, encode_space
from envloom._http.server.requests import parse_json
from envloom._http.wire.values import ValueEncoder, decode_tagged

WORDS = st.sampled_from(
    [
        *("Infinity", "NaN", "obs", "true", "", "\ud800", "0", "start", "stop", "step", "float32"),
        *("$array", "$scalar", "$tuple", "$dict", "$set", "$bytes", "$float", "$graph", "int8"),
    ]
)
EDGES = st.sampled_from([-1, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400, 1e308, 0.5, -0.0])
ATOMS = st.none() | st.booleans() | st.integers(0, 3) | EDGES | WORDS | st.text(max_size=4)
VALUES = st.recursive(
    ATOMS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=6,
)
PARAMETERS = ["fields", "seq", "tagged", "env_ids", "env_id", "format", "colours", "columns", "x"]
QUERIES = st.lists(st.tuples(st.sampled_from(PARAMETERS), ATOMS.map(str)), max_size=2).map(
    lambda pairs: "?" + urllib.parse.urlencode(pairs, errors="surrogatepass")
)
JSON = "application/json"
REFUSALS = {(400, "bad_request"), (403, "forbidden"), (409, "wrong_seq"), (422, "no_picture")}
ACTION_SPACES = {
    "discrete": spaces.Discrete(3),
    "nested": spaces.Dict(
        box=spaces.Box(-1, 1, (2,)),
        parts=spaces.Tuple([spaces.MultiBinary(2), spaces.Text(3)]),
        many=spaces.Sequence(spaces.Box(0, 9, (1,), np.uint8), stack=True),
        either=spaces.OneOf([spaces.Discrete(2), spaces.Sequence(spaces.Discrete(2))]),
        graph=spaces.Graph(spaces.Discrete(2), spaces.Discrete(2)),
    ),
}


@pytest.fixture(scope="module", params=ACTION_SPACES)
def fuzzed(request, server):
    factory = functools.partial(Sampler, spaces.Discrete(2), ACTION_SPACES[request.param])
    with server.make(factory, 2, seed=0, levels=[0, 1]) as batch:
        batch.post("/reset")
        yield batch


def spoiled(draw, value):
    """A valid value with one part, at any depth, replaced or dropped."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 5)) == 5:
        return draw(VALUES)
    value = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 9)) == 9:
        del value[key]
    else:
        value[key] = spoiled(draw, value[key])
    return value


def torn(draw, data):
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=3)) + data[start + draw(st.integers(0, 9)) :]


class Checker:
    """Sends requests to a batch, and holds each outcome to the OpenAPI document and the manual."""

    def __init__(self, batch):
        self.batch, self.statuses = batch, set()
        self.document = batch.server.ask("GET", "/openapi.json").json
        self.state = self.read_state()

    def read_state(self):
        status = self.batch.get("/status?tagged=true")
        moves = int(status.headers["etag"].strip('"').rpartition("-")[2])
        return moves, status.json, self.batch.get("/observe?tagged=true").json

    def validate(self, value, part):
        schema = part["content"][JSON]["schema"] | {"components": self.document["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)

    def __call__(self, method, route, body=None, **arguments):
        reply = self.batch.server.ask(method, self.batch.path + route, body, **arguments)
        before, self.state = self.state, self.read_state()
        self.statuses.add(reply.status)
        path = "/v1/envs/{name}" + route.partition("?")[0]
        operation = self.document["paths"][path][method.lower()]
        if reply.status >= 400:
            assert reply.refusal in REFUSALS, reply.body
            assert reply.refusal[1] != "no_picture" or path.endswith("/render")
            assert 0 < len(reply.message) < 1000  # it quotes only a part of what was sent
            self.validate(reply.json, operation["responses"]["default"])
            assert self.state == before
            return
        success = operation["responses"][str(reply.status)]
        if reply.headers["content-type"] == JSON:
            self.validate(reply.json, success)
        if body is not None and "headers" not in arguments:
            self.validate(as_documented(body), operation["requestBody"])
        if method == "GET":
            assert self.state == before
        elif self.state == before:  # only a repeat of the latest seq may move nothing
            assert method == "POST"
            assert "seq" in f"{route} {body}"
        else:
            assert self.state[0] == before[0] + 1
            if path.endswith("/step"):
                assert self.state[1]["seq"] == before[1]["seq"] + 1


def as_documented(body):
    """A JSON body without the shorthands that the schemas leave out: null members, and commas."""
    members = json.loads(body or "{}") if isinstance(body, bytes) else body
    members = {name: value for name, value in members.items() if value is not None}
    if fields := members.get("fields"):
        members["fields"] = (fields if isinstance(fields, str) else ",".join(fields)).split(",")
    return members


@pytest.fixture
def check(fuzzed):
    return Checker(fuzzed)


def test_json_bodies(fuzzed, check):
    common = {"env_ids": [1, 0], "fields": ["obs", "action", "info"]}
    valid = [
        ("POST", "/step", fuzzed.get("/sample").json),
        ("POST", "/step", fuzzed.get("/sample").json | common | {"seq": 1}),
        ("POST", "/step?tagged=true", fuzzed.get("/sample?tagged=true").json),
        ("POST", "/reset", {"seed": [1, 2], "options": [{"a": 1}, None], **common}),
        ("POST", "/reset?tagged=true", {"options": {"a": {"$array": ["int8", [1], "AA=="]}}}),
        ("PUT", "/options?tagged=true", {"options": {"a": {"$scalar": ["int8", 1]}}}),
        ("PUT", "/options", {"options": {"a": [1]}, "env_ids": [0]}),
        ("PUT", "/next_levels", {"levels": [0, 1], "env_ids": [1, 0]}),
    ]

    @settings(max_examples=500)
    @given(st.sampled_from(valid), st.booleans(), st.data())
    def run(request, binary, data):
        method, route, body = request
        text = json.dumps(spoiled(data.draw, body)).encode()
        if data.draw(st.integers(0, 7)) == 7:
            text = torn(data.draw, text)
        check(method, route, text, binary=binary)

    run()
    assert check.statuses >= {200, 204, 400}


def test_safetensors_bodies(fuzzed, check):
    sample = fuzzed.get("/sample", binary=True)
    data_bytes = sample.body[8 + int.from_bytes(sample.body[:8], "little") :]
    dtypes = st.sampled_from(
        ["bool", "uint8", "int64", "uint64", "float16", "float64", "complex64"]
    )
    tensors = arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=2))
    names = st.sampled_from([*sample.tensors, "env_ids", "seq", "fields", "actions.parts.1", "x"])

    @settings(max_examples=250)
    @given(st.sampled_from(["bytes", "header", "tensors"]), st.data())
    def run(how, data):
        if how == "bytes":
            body = torn(data.draw, sample.body)
        elif how == "header":
            header = json.dumps(spoiled(data.draw, sample.header)).encode()
            body = len(header).to_bytes(8, "little") + header + data_bytes
        else:
            changed = sample.tensors | data.draw(st.dictionaries(names, tensors, max_size=2))
            body = safetensors.numpy.save(changed, sample.header.get("__metadata__"))
        check("POST", "/step", body, headers={"Content-Type": TENSORS})

    run()
    assert check.statuses >= {200, 400}


def test_queries(fuzzed, check):
    actions = fuzzed.get("/sample").json
    routes = [("GET", f"/{route}", None) for route in ("observe", "sample", "render", "status")]

    @settings(max_examples=100)
    @given(st.sampled_from([*routes, ("POST", "/step", actions)]), QUERIES)
    def run(request, query):
        check(request[0], request[1] + query, request[2])

    run()
    assert check.statuses >= {200, 400}


def test_requests_for_a_batch(server):
    """The name is taken, so that a body that passes every check costs no process."""
    with server.make("Taxi-v4", name="taken"):
        valid = {"id": "Taxi-v4", "num_envs": 2, "seed": [1, 2], "autoreset": True}
        valid |= {"levels": {"start": 1, "stop": 3}, "env_kwargs": {"is_rainy": [True]}}

        @settings(max_examples=400)
        @given(st.data())
        def run(data):
            body = spoiled(data.draw, valid)
            body = body | {"name": "taken"} if isinstance(body, dict) else body
            assert server.ask("POST", "/v1/envs", body).refusal in {
                *((400, "bad_request"), (400, "too_many_envs")),
                *((403, "forbidden"), (409, "name_taken")),
            }
            name = data.draw(VALUES.filter(lambda name: name is not None))
            reply = server.ask("POST", "/v1/envs", {"id": "a", "name": name, "num_envs": 10**9})
            assert reply.status == 400

        run()
    for body in (
        b'{"id": NaN}',
        b"\xff\xfe{}",
        b"[]",
        b"",
        b'{"id": "a", "seed": %s}' % (b"9" * 5000),
    ):
        assert server.ask("POST", "/v1/envs", body).refusal == (400, "bad_request")


@settings(max_examples=150)
@given(SPACES)
def test_a_space_and_its_values_survive_the_wire(space):
    assert decode_space(parse_json(json.dumps(encode_space(space)))) == space
    space.seed(0)
    value = space.sample()
    same(
        decode_tagged(parse_json(json.dumps(ValueEncoder(tagged=True)(value), allow_nan=False))),
        value,
    )
