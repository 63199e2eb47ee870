"""A user's script that has joined no cluster. `test_ray.py` runs it in the sandbox."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import ray
import ray_sandbox
from envs import Counter
from scripts import all_end

import envloom


class AtHome(Counter):
    def home(self):
        return os.environ["HOME"]


def on_sigterm(*_):
    raise SystemExit(1)


ray_sandbox.require()
signal.signal(signal.SIGTERM, on_sigterm)
train = envloom.make_vec(AtHome, 3, backend="ray", workers=1)
started = psutil.Process().children(recursive=True)
[asker] = [p for p in started if any(word.endswith("dashboard.py") for word in p.cmdline())]
scratch = Path(asker.environ()["HOME"])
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
