"""Turns snapshots into text for a client to keep, and takes that text back.

The server keeps none, so a client may hold any number. The text is plain data, as a checkpoint is,
so nothing in it is unpickled. It is also signed, with a key that never leaves the server, because
a simulator checks nothing in a state that it is given.
"""

from __future__ import annotations

import base64
import hashlib
import hmac

from envloom._batch import checkpoint_format as stored
from envloom._batch.snapshots import Captured, Moment, Snapshot
from envloom._kernels.copier import Saved
from envloom._state.history import History, Refusal
from envloom._util import plain
from envloom._util.errors import CheckpointError

_SIGNATURE_BYTES = hashlib.sha256().digest_size


def sealed(snapshot: Snapshot, key: bytes) -> tuple[str, bool]:
    """Returns the text, and whether its restore needs a replay."""
    assert isinstance(snapshot, Captured)
    moment, env_id = snapshot.content, snapshot.row.env_id.item(0)
    assert isinstance(moment, Moment)
    history, copy = moment.history, moment.copy
    if copy is not None and isinstance(copy.saved, Saved) and copy.saved.is_pickle:
        copy = None
    parts = (
        stored.store_rows(snapshot.row),
        snapshot.seeds,
        stored.store_value(snapshot.options, env_id, "its options"),
        moment.identity,
        stored.store_history(history, env_id) if isinstance(history, History) else history.reason,
        copy and copy._replace(options=None),
    )
    data = plain.dumps(parts, scope=plain.Scope.RECORDS)
    return base64.b64encode(hmac.digest(key, data, "sha256") + data).decode(), copy is None


def opened(text: str, key: bytes) -> Snapshot:
    try:
        content = base64.b64decode(text, validate=True)
    except ValueError:
        content = b""
    signature, data = content[:_SIGNATURE_BYTES], content[_SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, hmac.digest(key, data, "sha256")):
        raise CheckpointError("this snapshot is damaged, or is not from this run of the server")
    rows, seeds, options, identity, history, copy = plain.loads(data, defer=True)
    options = stored.load_value(options)
    history = Refusal(history) if isinstance(history, str) else stored.load_history(history)
    moment = Moment(identity, history, copy and copy._replace(options=options))
    # A served batch has no set_attr, and leaves normalising to its client.
    return Captured(copy is None, stored.load_rows(rows), 0.0, seeds, options, {}, moment)
