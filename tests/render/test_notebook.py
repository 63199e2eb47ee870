"""`show` in a real kernel of Jupyter."""

import base64
import io

import numpy as np
from jupyter_client.manager import start_new_kernel
from PIL import Image
from scripts import ENVIRONMENT
from serving_envs import Exotic

WITHOUT_PILLOW = """
import warnings
from IPython.utils.capture import capture_output
with capture_output() as captured, warnings.catch_warnings(record=True) as warned:
    envs.show()
    sys.modules["PIL"] = None  # so that importing it fails
    envs.show()
assert [sorted(x.data) for x in captured.outputs] == [["image/png", "text/plain"], ["text/plain"]]
assert ["pip install pillow" in str(x.message) for x in warned] == [True]
"""

SETUP = """
import sys
import envloom, serving_envs
from IPython.display import clear_output
envs = envloom.make_vec(serving_envs.Exotic, 2, backend="serial")
envs.reset();
"""


def test_each_env_has_one_picture_in_a_cell_which_later_calls_replace():
    manager, client = start_new_kernel(env=ENVIRONMENT)

    def run(cell):
        """Returns the kind of each picture's message, its id and its pixels."""
        messages = []
        reply = client.execute_interactive(cell, output_hook=messages.append, timeout=60)
        assert reply["content"]["status"] == "ok", reply["content"]
        assert not [m for m in messages if m["content"].get("name") == "stdout"]
        shown = [m for m in messages if m["msg_type"].endswith("display_data")]
        files = [base64.b64decode(m["content"]["data"]["image/png"]) for m in shown]
        return (
            [m["msg_type"].split("_")[0] for m in shown],
            [m["content"]["transient"]["display_id"] for m in shown],
            [np.asarray(Image.open(io.BytesIO(file))) for file in files],
        )

    try:
        run(SETUP)
        kinds, ids, pictures = run(
            "envs.show(); envs.show(1); envs.step(envs.sample_actions()); envs.show(scale=1 / 8)"
        )
        later = run("envs.show(); clear_output(wait=True); envs.show(); envs.show()")
        assert run(WITHOUT_PILLOW) == ([], [], [])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert kinds == later[0] == ["display", "display", "update"]
    assert ids[0] == ids[2] != ids[1]
    assert later[1][1] == later[1][2] not in ids
    env = Exotic()
    env.reset()
    np.testing.assert_array_equal(pictures[0], env.render().repeat(52, 0).repeat(52, 1))
    env.step(None)
    np.testing.assert_array_equal(pictures[2], env.render())
