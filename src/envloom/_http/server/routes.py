"""The routes of the API, as one table."""

from __future__ import annotations

from typing import NamedTuple

from envloom._http.server import models
from envloom._http.server.models import Model, MoveQuery, TaggedQuery

BATCH_PATH = "/v1/envs/{name}"


class Route(NamedTuple):
    """One method on one path.

    Attributes:
        gives: The model of the reply. With none, the reply is empty (204) or a picture (200).
    """

    method: str
    path: str
    summary: str
    gives: type[Model] | None = None
    takes: type[Model] | None = None
    query: type[Model] = Model
    status: int = 200


# The server's own process answers these, by the method of `app.ServerApi` that has the same name.
SERVER_ROUTES = {
    "health": Route("GET", "/v1/health", "Does nothing.", models.Health),
    "list": Route("GET", "/v1/envs", "Lists the batches.", models.Batches),
    "make": Route("POST", "/v1/envs", "Makes a batch.", models.Batch, models.Spec, status=201),
    "describe": Route("GET", BATCH_PATH, "Describes a batch, and renews its lease.", models.Batch),
    "swap": Route("PUT", BATCH_PATH, "Swaps in a new batch, if built.", models.Batch, models.Spec),
    "close": Route("DELETE", BATCH_PATH, "Closes a batch.", status=204),
}

# The batch's process answers these, by the method of `ServedBatch` that has the same name. Their
# paths follow BATCH_PATH.
BATCH_ROUTES = {
    "step": Route("POST", "/step", "Steps running envs.", models.Step, models.Actions, MoveQuery),
    "reset": Route("POST", "/reset", "Starts episodes.", models.Step, models.Reset, MoveQuery),
    "snapshot": Route("POST", "/snapshot", "Takes snapshots.", models.Snapshots, models.Chosen),
    "restore": Route(
        "POST", "/restore", "Puts snapshots into envs.", models.Step, models.Restore, MoveQuery
    ),
    "observe": Route("GET", "/observe", "The latest rows.", models.Step, query=models.ObserveQuery),
    "sample": Route("GET", "/sample", "Draws random actions.", models.Actions, query=TaggedQuery),
    "status": Route("GET", "/status", "Where each env stands.", models.Status, query=TaggedQuery),
    "render": Route(
        "GET",
        "/render",
        "An env's picture. The header Envloom-Shape gives height, width and 3.",
        query=models.RenderQuery,
    ),
    "set_options": Route(
        "PUT", "/options", "Sets reset options.", None, models.Options, TaggedQuery, status=204
    ),
    "pin_levels": Route(
        "PUT", "/next_levels", "Sets each env's next level.", takes=models.Levels, status=204
    ),
}
