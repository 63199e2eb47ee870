"""The public interface as plain data, and what a later one has removed from it or changed."""

import contextlib
import dataclasses
import inspect

import typer.main

import envloom
from envloom._cli.app import app

_NOT_BUILT_BY_USERS = ("VecEnv", "Env", "Splits", "Step", "Rollout")
_PROTOCOLS = ("__len__", "__getitem__", "__enter__", "__exit__")
_BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def python_names():
    """Each public name, with its parameters if it is a function, or its bases if it is a class."""
    found = {}
    for module in (envloom, envloom.adapters, envloom.compiled):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = _described(value)
            if inspect.isclass(value):
                found |= _members(path, value)
                if name not in _NOT_BUILT_BY_USERS and inspect.isfunction(value.__init__):
                    found[f"{path}.__init__"] = _described(value.__init__)
    with contextlib.ExitStack() as stack:

        def batch():
            return stack.enter_context(envloom.make_vec("FrozenLake-v1", 1))

        envs = batch()
        envs.reset()
        instances = [
            envs,
            envloom.rollout(envs, lambda step: [0], 1),
            stack.enter_context(envloom.make("FrozenLake-v1")),
            stack.enter_context(envloom.make_splits("FrozenLake-v1")),
            envloom.EnvError(0, "failed"),
            envloom.Record("videos"),
        ]
        for instance in instances:
            for name in getattr(instance, "__dict__", ()):
                if not name.startswith("_"):
                    found.setdefault(f"envloom.{type(instance).__name__}.{name}", {})
        for name in ("to_gymnasium", "to_sb3", "to_torchrl"):
            adapter = getattr(envloom.adapters, name)(batch())
            found |= _members(f"envloom.adapters.{name}()", type(adapter))
            found[f"envloom.adapters.{name}().batch"] = _described(adapter.batch)
    return found


def _members(path, kind):
    """Those that envloom defines, and not the ones that come from another library's class."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("envloom")]
    names = {name for base in own for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return {
        f"{path}.{name}": _described(getattr(kind, name, None))
        for name in sorted(names)
        if not name.startswith("_") or name in _PROTOCOLS
    }


def _described(value):
    if inspect.isclass(value):
        builtin = [base.__name__ for base in value.__mro__ if base.__module__ == "builtins"]
        return {"bases": dict.fromkeys(builtin, True)}
    if not inspect.isroutine(value) or not callable(value):
        return {}
    parameters = {}
    for position, parameter in enumerate(inspect.signature(value).parameters.values()):
        kind, default = parameter.kind.name, parameter.default
        starred = kind.startswith("VAR_")
        parameters[kind if starred else parameter.name] = {
            "kind": kind,
            "position": position if kind in _BY_POSITION else None,
            "required": default is parameter.empty and not starred,
            "default": None if default is parameter.empty else repr(default),
        }
    return {"parameters": parameters}


def commands():
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        parameters = {}
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for parameter in command.params:
            about = {
                "position": arguments.index(parameter) if parameter in arguments else None,
                "required": parameter.required,
                "default": repr(parameter.default),
                "takes a value": not getattr(parameter, "is_flag", False),
                "repeats": parameter.multiple,
            }
            parameters |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], about)
        found[name] = {"parameters": parameters}
    return found


def routes(document):
    """From the server's OpenAPI document: each route, and the members of each kind of body."""
    found = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            if method == "parameters":
                continue
            found[f"{method.upper()} {path}"] = {
                "parameters": {
                    p["name"]: {
                        "in": p["in"],
                        "required": p["required"],
                        "default": p["schema"].get("default"),
                    }
                    for p in operation["parameters"]
                },
                "takes": dict.fromkeys(operation.get("requestBody", {}).get("content", ()), True),
                "gives": {
                    status: dict.fromkeys(response.get("content", ()), True)
                    for status, response in operation["responses"].items()
                },
            }
    for name, schema in document["components"]["schemas"].items():
        members = schema.get("properties", {})
        found[name] = {key: {"default": one.get("default")} for key, one in members.items()}
    return found


def breaks(released, present, path=""):
    """What would break a program written for ``released``. An optional addition does not."""
    if not (isinstance(released, dict) and isinstance(present, dict)):
        return [] if released == present else [f"{path} was {released!r}, and is {present!r}"]
    found = []
    for key, value in released.items():
        where = f"{path} {key}".strip()
        found += breaks(value, present[key], where) if key in present else [f"{where} is gone"]
    if path.endswith("parameters"):
        added = [key for key in present if key not in released and present[key]["required"]]
        found += [f"{path} {key} is new, and required" for key in added]
    return found
