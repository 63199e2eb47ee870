"""Wrote the files in this folder, with the released commit c6ef2ac.

It is to be run with that commit only, and never again for these files: their worth is that the
release wrote them. It is kept to show how they were made. A later release gets a folder of its own.

    PYTHONPATH=tests python tests/data/release_1/write.py
"""

# ruff: noqa: I001 (it imports that commit's modules)
import json
import pickle
import subprocess
import tempfile
from pathlib import Path

import interface
import release_cases as cases
import serving
from release_cases import CASES, FOLDER, FUTURE, PAST

import envloom
from envloom._recovery import file


def check(envs, state):
    """Each env is in mid-episode, and its anchor is a later one than its first."""
    assert not envs.observe().first.any()
    assert all(env["kind"] != "built" and env["steps"] < PAST for env in state["envs"])


def write_json(name, value):
    """With a line for each entry of each section."""
    sections = []
    for section, entries in value.items():
        lines = [f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items()]
        sections.append(f" {json.dumps(section)}: {{\n" + ",\n".join(lines) + "\n }")
    (FOLDER / name).write_text("{\n" + ",\n".join(sections) + "\n}\n")


def main():
    source = Path(envloom.__file__).parent
    subprocess.run(["git", "diff", "--quiet", "c6ef2ac", "--", "."], cwd=source, check=True)
    futures = {}
    for name, case in CASES.items():
        with case.build(seed=7) as envs:
            cases.live(envs).save(FOLDER / f"{name}.safetensors")
            check(envs, file.read(FOLDER / f"{name}.safetensors"))
            if name == "plain":
                (FOLDER / "state_dict.pickle").write_bytes(pickle.dumps(envs.state_dict()))
            futures[name] = cases.digest([envs.observe(), *cases.play(envs, FUTURE)])
    with cases.make_splits(seed=7) as splits:
        cases.live_splits(splits).save(FOLDER / "splits.safetensors")
        check(splits.train, file.read(FOLDER / "splits.safetensors")["splits"]["train"])
        futures["splits"] = cases.digest(cases.future_of_splits(splits))
    pickles = {}
    for name, made in cases.made_objects().items():
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(made))
        pickles[name] = cases.contents(made)
    arithmetic = {case.bare: cases.arithmetic(case.bare) for case in CASES.values() if case.bare}
    write_json("expected.json", {"futures": futures, "arithmetic": arithmetic, "pickles": pickles})

    with tempfile.TemporaryDirectory() as folder, serving.running(Path(folder)) as server:
        routes = interface.routes(server.ask("GET", "/openapi.json").json)
    listing = {"python": interface.python_names(), "commands": interface.commands()}
    write_json("interface.json", listing | {"routes": routes})


if __name__ == "__main__":
    main()
