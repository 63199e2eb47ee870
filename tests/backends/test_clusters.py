"""Jobs on a cluster: ranks that share a machine, OpenMP's binding, and jobs that are stopped."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from scripts import ENVIRONMENT, started

from envloom._util import machine, ranks

CORES = sorted(os.sched_getaffinity(0))
TORCHRUN = {"RANK": "1", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
SBATCH = {"SLURM_PROCID": "0", "SLURM_TASKS_PER_NODE": "8", "SLURM_CPUS_ON_NODE": "32"}
SRUN = {**SBATCH, "SLURM_STEP_TASKS_PER_NODE": "8(x2),2", "SLURM_NODEID": "1"}


@pytest.mark.parametrize(
    ("variables", "own", "share"),
    [
        ({}, 64, 64),
        (TORCHRUN, 64, 16),
        (TORCHRUN, 16, 16),  # each rank has cores of its own already
        (TORCHRUN, 32, 16),  # two ranks are bound to each socket
        (TORCHRUN, 4, 4),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "100"}, 64, 1),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "many"}, 64, 64),
        (SBATCH, 32, 32),  # the batch script is one process, however many tasks it may start
        (SRUN, 64, 4),
        (SRUN, 4, 4),
        (SRUN | {"SLURM_NODEID": "2"}, 64, 16),
        (SRUN | {"SLURM_CPUS_PER_TASK": "3"}, 64, 3),
        (SRUN | {"SLURM_NODEID": "2"} | TORCHRUN, 64, 4),  # each task is a torchrun
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 64, 32),
    ],
)
def test_a_rank_takes_its_share_of_a_machine_with_64_cores(monkeypatch, variables, own, share):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(machine, "_cgroup_folders", lambda *_: [])
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64 if pid else own)))
    assert machine.usable_cores() == share


@pytest.mark.parametrize(("limited", "share"), [("job", 2), ("job/rank", 8)])
def test_a_quota_is_shared_only_if_it_is_the_whole_jobs(tmp_path, monkeypatch, limited, share):
    files = {"self/cgroup": "0::/job/rank", f"{os.getppid()}/cgroup": "0::/job"}
    for name, text in {**files, f"{limited}/cpu.max": "800000 100000"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_PROCESSES", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    assert machine.usable_cores() == share


RANK = """
    import json, os, pathlib, sys, time, warnings
    import envloom
    from envloom._batch import rank_seeds
    from envs import Counter

    rank, warned = int(os.environ["RANK"]), []

    def in_turn(case, seed, later=None, file=None):
        "Rank 1 begins only when rank 0 is done, so a collective would hang."
        turn = pathlib.Path(case)
        while rank and not turn.exists():
            time.sleep(0.01)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with envloom.make_vec(Counter, 4, seed=seed, backend="serial") as envs:
                envs.reset(seed=later)
                if file:
                    if not os.path.exists(file):
                        envs.save(file)
                    envs.load(file)
                envloom.evaluate(envs, lambda step: [0] * len(step), episodes=4, seed=99)
        turn.touch()
        warned.extend(case for x in caught if "another rank" in str(x.message))
        rank_seeds._claims.has_warned = False

    with envloom.make_vec(Counter, 64) as envs:
        workers = len(envs.worker_pids)
    in_turn("own", rank)
    in_turn("own again", rank)
    in_turn("none", None)
    in_turn("equal", 5)
    in_turn("own, at a reset", None, 20 + rank)
    in_turn("equal, at a reset", None, 6)
    in_turn("overlapping", [100 + rank + i for i in range(4)])
    in_turn("own files", 30 + rank, file=f"{rank}.safetensors")
    in_turn("one file", None, file="both.safetensors")

    import torch.distributed

    torch.distributed.init_process_group("gloo")
    rank_seeds._claims.on_this_machine = lambda *_: False  # as if each rank had its own
    in_turn("own, in a group", 10 + rank)
    in_turn("equal, in a group", 7)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    pathlib.Path(f"{rank}.json").write_text(json.dumps([workers, warned]))
"""


def test_under_torchrun_ranks_share_the_cores_and_hear_of_equal_seeds(tmp_path):
    (tmp_path / "rank.py").write_text(textwrap.dedent(RANK))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, "rank.py"]
    variables = {**ENVIRONMENT, "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    share = max(machine.usable_cores() // 2, 1)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == [share, []]
    warned = ["equal", "equal, at a reset", "overlapping", "one file", "equal, in a group"]
    assert second == [share, warned]


def test_a_ranks_launcher_is_found_past_a_wrapper_script():
    program = "from envloom._util import ranks; print(ranks.local()[1])"
    command = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, program]
    assert int(subprocess.check_output(command, env={**ENVIRONMENT, **TORCHRUN})) == os.getpid()
    assert ranks.local() is None


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_workers_and_threads_are_not_bound_to_the_callers_core(tmp_path, monkeypatch):
    source = """
        import ctypes, importlib.util, os, pathlib, threading
        import envloom
        from envloom._kernels import thread_pool
        from envs import Counter

        # It is torch's OpenMP that binds, and that loads in a hundredth of the time.
        [torch] = importlib.util.find_spec("torch").submodule_search_locations
        OPENMP = str(next(pathlib.Path(torch, "lib").glob("libgomp*")))

        class Where(Counter):
            def cores(self):
                ctypes.CDLL(OPENMP)
                return sorted(os.sched_getaffinity(0))

        print(len(Where().cores()))
        for start in ("fork", "fresh"):
            with envloom.make_vec(Where, 2, start=start) as envs:
                print(len(envs.worker_pids), envs.call("cores"))
        thread_pool.SECONDS_PER_THREAD = 1e-9  # so that a helper starts
        with envloom.make_vec("CartPole-v1", 64, backend="compiled") as envs:
            envs.reset()
            for _ in range(20):
                envs.step(envs.sample_actions())
            helper, *_ = (x for x in threading.enumerate() if x.name == "envloom-compiled")
            print(sorted(os.sched_getaffinity(helper.native_id) ^ os.sched_getaffinity(0)))
        print(len(os.sched_getaffinity(0)), os.environ["OMP_PROC_BIND"])
    """
    monkeypatch.setitem(ENVIRONMENT, "OMP_PROC_BIND", "true")
    with started(tmp_path, source) as process:
        out, err = process.communicate(timeout=120)
    assert out.splitlines() == ["1", *[f"2 {[CORES] * 2}"] * 2, str(CORES), "1 true"], err


def test_a_job_that_is_stopped_and_continued_does_not_time_out(tmp_path):
    source = """
        import os, time
        import envloom
        from envs import Counter

        class Waits(Counter):
            def step(self, action):
                print("stepping", flush=True)
                while not os.path.exists("go"):
                    time.sleep(0.01)
                os.remove("go")
                return super().step(action)

        with envloom.make_vec([Waits, Counter], workers=2, timeout=0.8) as envs:
            envs.reset()
            envs.step([0, 0])
            envs.send([0, 0])
            envs.recv(1)
            while not os.path.exists("back"):  # this time, it is stopped between two calls
                time.sleep(0.01)
            envs.recv(1)
            print("done", flush=True)
            envs.step([0, 0])
    """
    with started(tmp_path, source) as process:
        for file in (None, "back"):
            assert process.stdout.readline() == "stepping\n", process.stderr.read()
            time.sleep(0.1)
            job = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
            for member in job:
                member.send_signal(signal.SIGSTOP)
            time.sleep(1)
            if file:
                (tmp_path / file).touch()
            for member in job:
                member.send_signal(signal.SIGCONT)
            time.sleep(0.1)
            (tmp_path / "go").touch()
        out, err = process.communicate(timeout=60)
    assert out == "done\nstepping\n", err
    assert "env 0 passed the timeout of 0.8 s" in err  # an env that is really stuck still does
