"""Keeps a client from choosing a file, a module or a window through an env's arguments.

The server cannot know what an env does with an argument. So it refuses every key and every text
that looks like a path or a module, at any depth. The operator can exempt a key with ``--trust``.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, NoReturn

from envloom._http.wire.messages import Refusal

_PATH_KEY = re.compile(
    r"(path|filename|dirname|directory|folder)s?(_|$)"
    r"|(?<!pro)files?(_|$)"
    r"|(^|_)((log|out|work|tmp|data)?dirs?|ur[il]s?|modules?|xml|urdf|entry_?point|env_id)(_|$)"
)
_PATH_TEXT = re.compile(r"[/\\\0<]|^[.~$]|\S[.:]\S")  # a/b, ~, ant.xml, module:Env, <include
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+")


def screen_id(env_id: str) -> None:
    if ":" in env_id:
        raise Refusal(
            403,
            "forbidden",
            f"the id {env_id!r:.80} names a module, and the server imports nothing for a client: "
            "its operator can add the env with --import or --env",
        )


def screen(value: Any, name: str, trusted: Collection[str], top_key: Any = None) -> None:
    """Raises ``Refusal`` if ``env_kwargs`` or options could name a file, a module or a window.

    Args:
        top_key: The outermost key above ``value``, which the refusal suggests for ``--trust``.
    """
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    if isinstance(value, str):
        if _PATH_TEXT.search(value):
            _refuse(f"{name} is {value!r:.80}, which could name a file or a module", top_key)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key in trusted:
                continue
            where, outermost = f"{name}[{key!r:.80}]", key if top_key is None else top_key
            if key == "render_mode" and not (isinstance(item, str) and item == "rgb_array"):
                _refuse(
                    f"{where} could open a window on the server (/render needs none)", outermost
                )
            if isinstance(key, str) and _PATH_KEY.search(_WORD_BREAK.sub("_", key).lower()):
                _refuse(f"{where} could name a file or a module", outermost)
            screen(key, f"a key of {name}", trusted, outermost)
            screen(item, where, trusted, outermost)
    elif isinstance(value, list | tuple | set):
        for item in value:
            screen(item, name, trusted, top_key)


def _refuse(what: str, key: Any) -> NoReturn:
    advice = "" if key is None else f": the server's operator can allow it with --trust {key!s:.80}"
    raise Refusal(403, "forbidden", what + advice)
