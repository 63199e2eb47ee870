"""The Python in the README and the manual runs, and the package installs as users install it."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from scripts import output_of

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p)], ids=lambda page: page.name)
def test_the_code_runs(tmp_path, page):
    assert output_of(tmp_path, code_of(page) + "\nprint('the end')").endswith("the end")


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_a_wheel_works_outside_the_checkout(tmp_path):
    def run(*command, **arguments):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    [wheel] = tmp_path.glob("*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    assert (tmp_path / "site/envloom/py.typed").exists()
    # With -S no .pth file is read, so the checkout is not on the path.
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    source = (
        "import envloom; envs = envloom.make_vec('CartPole-v1', 4);"
        "print(len(envs.reset()), envloom.__file__)"
    )
    output = run(sys.executable, "-S", "-c", source, env={**os.environ, "PYTHONPATH": path})
    assert output.split() == ["4", str(tmp_path / "site/envloom/__init__.py")]
