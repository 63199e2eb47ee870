"""The code in the manual and in the docstrings runs, links lead somewhere, and a wheel installs."""

import doctest
import functools
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scripts import output_of

import envloom
from envloom._envs import catalogue

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p)], ids=lambda page: page.name)
def test_the_code_runs(tmp_path, page):
    assert output_of(tmp_path, code_of(page) + "\nprint('the end')").endswith("the end")


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """The anchors that a git host gives to a page's headings. mkdocs.yml asks for the same."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    texts = (re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading) for heading in headings)
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken


def public_objects(module=envloom, prefix=""):
    """Yields each public module, class, function, method and property, with its dotted name."""
    yield prefix.rstrip(".") or "envloom", module
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_objects(value, f"{prefix}{name}.")
        elif callable(value):
            yield prefix + name, value
        if inspect.isclass(value):
            for member_name, member in inspect.getmembers(value, is_method_or_property):
                if not member_name.startswith("_"):
                    yield f"{prefix}{name}.{member_name}", member


def is_method_or_property(member):
    kinds = property | functools.cached_property
    return inspect.isfunction(member) or inspect.ismethod(member) or isinstance(member, kinds)


PUBLIC = dict(public_objects())


@pytest.mark.parametrize("name", [n for n in PUBLIC if ">>>" in (PUBLIC[n].__doc__ or "")])
def test_the_docstring_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(catalogue, "_registered", {})  # some examples register an env
    predefined = {"__name__": "__main__", "envloom": envloom, "np": np}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, predefined, name, None, 0)
    flags, report = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE, []
    result = doctest.DocTestRunner(verbose=False, optionflags=flags).run(example, out=report.append)
    assert not result.failed, "".join(report)


def classes_and_functions():
    """The public names that are not modules, or members of a class."""
    return [
        name
        for name, value in PUBLIC.items()
        if callable(value) and not inspect.isclass(PUBLIC.get(name.rpartition(".")[0]))
    ]


@pytest.mark.parametrize("name", classes_and_functions())
def test_each_class_and_function_has_an_example(name):
    assert re.search(r"^Example:\n+ +>>> ", inspect.cleandoc(PUBLIC[name].__doc__), re.MULTILINE)


def test_the_reference_lists_each_class_and_function():
    listed = re.findall(r"^::: envloom\.(\S+)", (ROOT / "docs/reference.md").read_text(), re.M)
    assert sorted(listed) == sorted(classes_and_functions())


def arguments_of(value):
    """The names of the arguments that a user passes to a function, a method or a class."""
    function = value.__init__ if inspect.isclass(value) else value
    if not inspect.isroutine(function) or inspect.ismethoddescriptor(function):
        return []  # a property, or a constructor that is inherited from a built-in class
    if (function.__doc__ or "").startswith("Not for users"):
        return []
    return [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.mark.parametrize("name", [name for name in PUBLIC if callable(PUBLIC[name])])
def test_each_argument_is_documented(name):
    docstring = PUBLIC[name].__doc__
    assert docstring
    documented = re.findall(r"^ +\*{0,2}(\w+): ", docstring, re.MULTILINE)
    assert not [argument for argument in arguments_of(PUBLIC[name]) if argument not in documented]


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
    packages = [folder for folder in sys.path if folder.endswith("-packages")]
    path = os.pathsep.join([str(tmp_path / "site"), *packages])
    source = (
        "import envloom; envs = envloom.make_vec('CartPole-v1', 4);"
        "print(len(envs.reset()), envloom.__file__)"
    )
    output = run(sys.executable, "-S", "-c", source, env={**os.environ, "PYTHONPATH": path})
    assert output.split() == ["4", str(tmp_path / "site/envloom/__init__.py")]
