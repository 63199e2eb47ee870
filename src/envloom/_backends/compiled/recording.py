"""Records videos of compiled envs, by rendering their reference envs."""

from __future__ import annotations

from collections.abc import Iterable

from envloom._backends.compiled.reference_envs import ReferenceEnvs
from envloom._data.rows import OVER, Rows
from envloom._envs.recipe import GymEnv
from envloom._render.picture import frame_rate, picture, require_picture
from envloom._render.recording import Recorder
from envloom._runner.plan import Plan
from envloom._runner.watchdog import Phase, fault, new_mark


class Recorders:
    """The recorders of a batch. It is false if no env is recorded."""

    def __init__(self, envs: ReferenceEnvs, plan: Plan, template: GymEnv) -> None:
        self._envs = envs
        self._recorders: dict[int, Recorder] = {}
        if (record := plan.record) is not None:
            require_picture(template)
            self._recorders = {i: Recorder(record, i, frame_rate(template)) for i in record.env_ids}

    def __bool__(self) -> bool:
        return bool(self._recorders)

    def start(self, ids: Iterable[int]) -> None:
        """Starts a new file for each of these envs that is recorded."""
        for env_id in filter(self._recorders.__contains__, ids):
            try:
                self._recorders[env_id].start(picture(self._envs.get(env_id).env))
            except Exception as error:
                raise fault(new_mark(env_id, Phase.RESET), error) from error

    def add_frames(self, rows: Rows) -> None:
        """Call it after each step, and before that step's automatic resets."""
        for env_id, recorder in self._recorders.items():
            for is_over in rows.flagged(OVER)[rows.env_id == env_id]:
                try:
                    recorder.add(picture(self._envs.get(env_id).env))
                    if is_over:
                        recorder.finish()
                except Exception as error:
                    raise fault(new_mark(env_id, Phase.STEP), error) from error

    def hand_over(self) -> dict[int, Recorder]:
        """Returns the recorders by env id, with their files open, for the caller to close."""
        recorders, self._recorders = self._recorders, {}
        return recorders

    def close(self) -> None:
        for recorder in self.hand_over().values():
            recorder.close()
