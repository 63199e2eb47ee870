"""A user's script that has joined no cluster. `test_ray.py` runs it in the sandbox."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import ray
import ray_sandbox
from envs import Counter
from ray._private import ray_constants, services
from scripts import all_end

import envloom


class AtHome(Counter):
    def home(self):
        return os.environ["HOME"]


def on_sigterm(*_):
    raise SystemExit(1)


ray_sandbox.require()

# A Ray whose private parts have changed is named, and is not started.
for module, name in (
    (ray_constants, "ENABLE_RAY_CLUSTER"),
    (services, "get_ray_address_from_environment"),
):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(module, name)
        with pytest.raises(envloom.UsageError, match=rf"Ray {ray.__version__} .*{name}.*ray.init"):
            envloom.make_vec(Counter, backend="ray")
    assert not ray.is_initialized()

# The Ray that envloom starts has a scratch home and a loopback address. The envs do not notice.
signal.signal(signal.SIGTERM, on_sigterm)
train = envloom.make_vec(AtHome, 3, backend="ray", workers=1)
started = psutil.Process().children(recursive=True)
# Of Ray's processes, this is the one that would ask a cloud's metadata address.
[dashboard] = [p for p in started if any(word.endswith("dashboard.py") for word in p.cmdline())]
scratch = Path(dashboard.environ()["HOME"])
assert scratch != Path.home()
assert (scratch / "ray_bootstrap_config.yaml").exists()
assert not (Path.home() / ".ray").exists()
assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
assert signal.getsignal(signal.SIGTERM) is on_sigterm
assert set(train.call("home")) == {str(Path.home())}

# Nothing is reserved, so any number of batches fit; and Ray lasts as long as one of them.
assert ray.available_resources()["CPU"] == ray.cluster_resources()["CPU"]
single = envloom.make(AtHome, backend="ray")
train.close()
single.reset()
assert single.step(0).obs == 1
single.close()
assert not ray.is_initialized()
assert not scratch.exists()
assert all_end([process.pid for process in started], 30)

# It starts again, and outlives the thread that started it.
with ThreadPoolExecutor(1) as threads:
    envs = threads.submit(envloom.make_vec, Counter, backend="ray").result()
envs.reset()
assert envs.step([0]).obs.tolist() == [[1]]
ray.shutdown()
envs.close()
assert not ray.is_initialized()
