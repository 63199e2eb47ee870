"""The example clients, in their own languages, against a real server."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from serving_envs import LARGE, Exotic

import envloom

CLIENTS = Path(__file__).parents[2] / "examples/clients"


def needs(*programs):
    missing = [program for program in programs if shutil.which(program) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}, which .ci/run installs")


def output(server, *command):
    environment = {**os.environ, "ENVLOOM_TOKEN": server.token or "", "no_proxy": "127.0.0.1"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def compiled(source, folder):
    command = ["rustc", "--edition", "2021", "-o", folder / "program", source]
    subprocess.run(command, check=True, timeout=200)
    return folder / "program"


def check_play(server, *command, autoreset=True):
    expected = []
    with envloom.make_vec("CartPole-v1", 4, seed=0, autoreset=autoreset, backend="serial") as envs:
        step = envs.reset()
        for _ in range(200):
            if len(step.running):
                step = envs.step(step.running.obs[:, 2] > 0)
                over = step[step.episode_over]
                expected += zip(over.env_id.tolist(), over.episode_return.tolist(), strict=True)
    before = server.names()
    lines = map(str.split, output(server, *command, server.url))
    assert [(int(env), float(total)) for env, total in lines] == expected
    assert len(expected) >= 4
    assert server.names() == before


@needs("curl", "jq")
def test_curl(server):
    check_play(server, CLIENTS / "play.sh", autoreset=False)


@needs("rustc")
def test_rust(server, tmp_path):
    check_play(server, compiled(CLIENTS / "rust/play.rs", tmp_path))


@needs("elixir")
def test_elixir(server):
    check_play(server, "elixir", CLIENTS / "elixir/play.exs")


RUST = """
#![allow(dead_code)]
#[path = "CLIENT"] mod envloom;
fn main() -> envloom::Result<()> {
    let args: Vec<String> = std::env::args().collect();
    let mut client = envloom::Client::connect(&args[1])?;
    let batch = client.make(&args[2])?;
    let name = batch.get("name")?.text()?;
    let parts = batch.get("observation_space")?.get("spaces")?;
    println!("{:?}", parts.get("far")?.get("low")?.numbers::<f64>()?);
    let high = parts.get("pair")?.get("spaces")?.get("0")?.get("high")?;
    println!("{}", high.text()?.parse::<i64>()?);
    let step = client.reset(name, "obs")?;
    println!("{:?}", step.read("obs.far", "F64", f64::from_le_bytes)?);
    println!("{:?}", step.read("obs.pair.0", "I64", i64::from_le_bytes)?);
    println!("{:?}", step.shape("obs.image")?);
    println!("{:?}", step.read("obs.image", "U8", u8::from_le_bytes)?);
    client.close(name)
}
"""
ELIXIR = """
[client, url, spec] = System.argv()
Code.require_file(client)
batch = Envloom.make(url, spec)
parts = batch["observation_space"]["spaces"]
step = Envloom.reset(batch, "obs")
for value <- [
  parts["far"]["low"], hd(parts["pair"]["spaces"])["high"],
  step["obs.far"], step["obs.pair.0"], step["obs.word"], step["obs.image"]
], do: IO.inspect(value, limit: :infinity, width: :infinity, charlists: :as_lists)
Envloom.close(batch)
"""
IMAGE = (np.arange(60) * 4).reshape(1, 5, 4, 3)


@needs("rustc")
def test_hard_values_reach_rust_exactly(server, tmp_path):
    source = tmp_path / "main.rs"
    source.write_text(RUST.replace("CLIENT", str(CLIENTS / "rust/envloom.rs")))
    spec = json.dumps(server.spec(Exotic))
    assert output(server, compiled(source, tmp_path), server.url, spec) == [
        *("[-inf, 0.0]", str(LARGE + 9), "[-inf, 0.0]", f"[{LARGE}]"),
        *("[1, 5, 4, 3]", str(IMAGE.ravel().tolist())),
    ]


@needs("elixir")
def test_hard_values_reach_elixir_exactly(server, tmp_path):
    source = tmp_path / "main.exs"
    source.write_text(ELIXIR)
    arguments = (CLIENTS / "elixir/envloom.exs", server.url, json.dumps(server.spec(Exotic)))
    assert output(server, "elixir", source, *arguments) == [
        *('["-Infinity", 0.0]', str(LARGE + 9), "[[:neg_infinity, 0.0]]", f"[{LARGE}]"),
        *('["w0"]', str(IMAGE.tolist())),
    ]
