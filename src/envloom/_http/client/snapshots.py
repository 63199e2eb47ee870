"""The snapshots of a served batch. Each holds the server's own, as text that only it can read."""

from __future__ import annotations

import json
from typing import Any, cast

from envloom._batch.snapshots import Captured, Snapshots
from envloom._data.layout import Array
from envloom._http.client.backend import RemoteBackend
from envloom._http.client.transport import Refused
from envloom._util.errors import CheckpointError


class RemoteSnapshots(Snapshots):
    def _contents(self, ids: Array | None) -> list[tuple[str, bool]]:
        reply = self._post("/snapshot", ids)
        return list(zip(reply["snapshots"], reply["by_replay"], strict=True))

    def _put(self, ids: Array | None, snapshots: list[Captured], seeds: list[int | None]) -> None:
        texts = [snapshot.content for snapshot in snapshots]
        if not all(isinstance(text, str) for text in texts):
            raise CheckpointError(
                "a served batch takes only the snapshots that its server has made"
            )
        is_one = all(text is texts[0] for text in texts)
        self._session.supervisor.drop_pause()
        self._post(
            "/restore?fields=flags", ids, snapshots=texts[0] if is_one else texts, reseed=seeds
        )

    def _post(self, path: str, ids: Array | None, **members: Any) -> Any:
        supervisor = self._session.supervisor
        try:
            supervisor.mend()
            body = cast(RemoteBackend, self._session.backend).post(path, ids, **members)
        except BaseException as error:
            if isinstance(error, Refused) and error.code == "inexact":
                raise CheckpointError(str(error)) from None
            supervisor.fail(error)
        return json.loads(body)
