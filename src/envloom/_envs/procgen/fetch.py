"""Gets the engine out of OpenAI's wheel, which pip will not install on a current Python."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from envloom._util.errors import UsageError

VERSION = "0.10.7"
VARIABLE = "ENVLOOM_PROCGEN_DIR"


class Wheel(NamedTuple):
    tag: str
    sha256: str
    library_sha256: str


WHEELS = {
    ("linux", "x86_64"): Wheel(
        "manylinux2014_x86_64",
        "4b594d14e42f0f2166e59a9e294477b906eb99c90c3343b570b7124cbc865f53",
        "f44786431a902e9ae1a32cd44f4aa650f4bdad893240a322e49e6098d6a7a2ea",
    ),
    ("darwin", "x86_64"): Wheel(
        "macosx_10_9_x86_64",
        "277c0e781dc80ec568f0da428185d0b767ff1b6610304af85c7b7522d0ecfec6",
        "dc47047c3aee49e110f907f0533391ac1ad49c457da867931566bc85a7445361",
    ),
}


def official_wheel() -> Wheel:
    wheel = WHEELS.get((sys.platform, platform.machine()))
    if wheel is None:
        raise UsageError(
            f"OpenAI's Procgen engine is built for x86-64 Linux and macOS, not {sys.platform} on "
            f"{platform.machine()}: use an x86-64 Python or container, or build procgen {VERSION} "
            f"from source and set {VARIABLE} to its package folder"
        )
    return wheel


def fetch(wheel: Wheel, folder: Path) -> None:
    """Makes ``folder`` appear whole or not at all, even if another process does the same."""
    print(
        f"envloom: fetching the Procgen engine (procgen {VERSION}) with pip into {folder}",
        file=sys.stderr,
        flush=True,
    )
    with tempfile.TemporaryDirectory(prefix="partial-", dir=folder.parent) as name:
        scratch = Path(name)
        file = _download(wheel, scratch)
        if (found := sha256(file)) != wheel.sha256:
            raise _failed(
                wheel,
                f"{file.name} has SHA-256 {found}, not {wheel.sha256}, so pip's index or cache "
                "holds something other than OpenAI's wheel",
            )
        with zipfile.ZipFile(file) as archive:
            archive.extractall(scratch)
        (scratch / f"procgen-{VERSION}.dist-info/LICENSE").rename(scratch / "procgen/LICENSE")
        with contextlib.suppress(OSError):  # another process was first; the caller checks
            (scratch / "procgen").rename(folder)


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _download(wheel: Wheel, scratch: Path) -> Path:
    command = [*_pip(wheel), *_arguments(wheel), "--dest", str(scratch)]
    command += ["--quiet", "--no-input", "--disable-pip-version-check"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    files = list(scratch.glob("*.whl"))
    if done.returncode or len(files) != 1:
        said = "\n".join(done.stderr.strip().splitlines()[-4:])
        raise _failed(wheel, f"pip ended with status {done.returncode}:\n{said}")
    return files[0]


def _pip(wheel: Wheel) -> list[str]:
    if importlib.util.find_spec("pip") is not None:
        return [sys.executable, "-m", "pip"]
    # Any Python's pip will do, since nothing is installed.
    if program := shutil.which("pip") or shutil.which("pip3"):
        return [program]
    raise _failed(wheel, "there is no pip; add it with `python -m ensurepip` or envloom[procgen]")


def _arguments(wheel: Wheel) -> list[str]:
    target = ["--python-version=3.10", "--implementation=cp", f"--platform={wheel.tag}"]
    return ["download", "--no-deps", "--only-binary=:all:", *target, f"procgen=={VERSION}"]


def _failed(wheel: Wheel, cause: str) -> UsageError:
    return UsageError(
        f"the Procgen engine could not be fetched: {cause}\nTry again, or on a machine with "
        f"access run `pip {' '.join(_arguments(wheel))}`, unzip the wheel here and set "
        f"{VARIABLE} to that folder"
    )
