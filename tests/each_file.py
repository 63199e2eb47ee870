"""Runs each test file in a pytest process of its own, a few at a time: `make test`.

One process for all would import torch, JAX and every simulator. Each of its thousands of forks
would then take several times as long, and once it had used JAX or OpenGL it could not fork at all.

Arguments name the files or folders to run. The default is all.
"""

import collections
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(os.path.relpath(Path(__file__).parent))
JOBS = int(os.environ.get("JOBS") or 2)
LONGEST = ("test_ray.py", "test_docs.py")  # these start first, so that none ends up running alone


def run(file):
    # Without bytecode, each process would compile envloom, and rewrite Hypothesis's assertions.
    variables = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", file],
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    summaries = re.findall(r"^\d+ \w+.* in [\d.]+s", result.stdout, re.MULTILINE)
    summary = summaries[-1] if summaries else f"pytest ended with status {result.returncode}"
    print(f"{file}: {summary}", flush=True)
    return result, summary


def main(places):
    files = [x for p in places for x in (sorted(p.rglob("test_*.py")) if p.is_dir() else [p])]
    files.sort(key=lambda file: file.name not in LONGEST)
    with ThreadPoolExecutor(JOBS) as pool:
        results = dict(zip(files, pool.map(run, files), strict=True))
    counts, failed = collections.Counter(), []
    for file, (result, summary) in results.items():
        for count, outcome in re.findall(r"(\d+) (passed|failed|skipped|error)", summary):
            counts[outcome] += int(count)
        # pytest's status is 5 for a file that skips itself as a whole.
        if result.returncode and not (result.returncode == 5 and "skipped" in summary):
            failed.append(file)
            print(f"\n{file}:\n{result.stdout}")
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    if failed or not files:
        sys.exit(f"FAILED: {' '.join(map(str, failed)) or 'there are no test files'}")


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])] or [TESTS])
