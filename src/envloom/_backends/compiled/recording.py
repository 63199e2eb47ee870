"""Records compiled envs, by drawing their twins."""

from __future__ import annotations

from collections.abc import Iterator

from envloom._backends.compiled.reference_envs import Twins
from envloom._data.rows import OVER, Rows
from envloom._envs.recipe import GymEnv
from envloom._render.picture import frame_rate, picture, require_picture
from envloom._render.recording import Recorder
from envloom._runner.plan import Plan
from envloom._runner.watchdog import Phase, fault, new_mark


class Filming:
    """False if no env is recorded. It must see each step before any automatic reset."""

    def __init__(self, twins: Twins, plan: Plan, template: GymEnv) -> None:
        self._twins = twins
        self._recorders: dict[int, Recorder] = {}
        if (record := plan.record) is not None:
            require_picture(template)
            self._recorders = {i: Recorder(record, i, frame_rate(template)) for i in record.env_ids}

    def __bool__(self) -> bool:
        return bool(self._recorders)

    def began(self, rows: Rows) -> None:
        for env_id, _ in self._recorded(rows):
            self.start(env_id)

    def start(self, env_id: int) -> None:
        try:
            if env_id in self._recorders:
                self._recorders[env_id].start(picture(self._twins.state(env_id).env))
        except Exception as error:
            raise fault(new_mark(env_id, Phase.RESET), error) from error

    def stepped(self, rows: Rows) -> None:
        for env_id, row in self._recorded(rows):
            try:
                self._recorders[env_id].add(picture(self._twins.state(env_id).env))
                if rows.flags[row] & OVER:
                    self._recorders[env_id].finish()
            except Exception as error:
                raise fault(new_mark(env_id, Phase.STEP), error) from error

    def give_up(self) -> dict[int, Recorder]:
        """The cameras by env id, with their files open. They are now the caller's to close."""
        recorders, self._recorders = self._recorders, {}
        return recorders

    def close(self) -> None:
        for recorder in self.give_up().values():
            recorder.close()

    def _recorded(self, rows: Rows) -> Iterator[tuple[int, int]]:
        for env_id in self._recorders:
            for row in (rows.env_id == env_id).nonzero()[0].tolist():
                yield env_id, row
