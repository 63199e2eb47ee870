"""Runs the tests that `selection.py` names in a Windows Python, under Wine: `make test-windows`.

Arguments go to pytest. Windows has no `envloom serve`, so the one for `connect` runs here.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WINE = (ROOT / ".wine").resolve()
PYTHON = WINE / "python"
# Microsoft's C and C++ libraries come with this Python. With Wine's own, JAX crashes.
RUNTIME = (
    "ucrtbase,vcruntime140,vcruntime140_1,concrt140,"
    "msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait"
)


def as_windows_sees(*paths):
    return ";".join("Z:" + str(path).replace("/", "\\") for path in paths)


def main():
    sys.path.insert(0, str(ROOT / "tests" / "support"))
    import serving

    # A path file, since the tests give their scripts a PYTHONPATH of their own.
    (PYTHON / "Lib" / "site-packages" / "envloom.pth").write_text(as_windows_sees(ROOT / "src"))
    with (
        tempfile.TemporaryDirectory() as folder,
        serving.running(Path(folder), "--workers", "1") as server,
    ):
        variables = {
            **os.environ,
            "WINEPREFIX": str(WINE / "prefix"),
            "WINEPATH": as_windows_sees(PYTHON, PYTHON / "Library" / "bin"),
            "WINEDEBUG": "-all",
            # Download and show nothing.
            "WINEDLLOVERRIDES": f"{RUNTIME}=n,b;mscoree,mshtml,winedbg.exe=",
            "KMP_AFFINITY": "disabled",  # or torch's OpenMP aborts on a call that Wine lacks
            "PYTHONPATH": as_windows_sees(ROOT / "tests" / "windows"),
            "NUMBA_CACHE_DIR": as_windows_sees(WINE / "numba"),
            "PYTHONPYCACHEPREFIX": as_windows_sees(WINE / "bytecode"),
            "PYTHONDONTWRITEBYTECODE": "",
            "SERVER_URL": server.url,
            "SERVER_FOLDER": as_windows_sees(folder),
        }
        command = ["wine", PYTHON / "python.exe", "-m", "pytest", "-p", "selection", *sys.argv[1:]]
        # Under Wine, Python can start only if its standard streams are pipes.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=ROOT, env=variables, **pipes) as tests:
            while output := tests.stdout.read1():
                os.write(1, output)
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main())
