"""Released names, signatures, op schemas and flags are still there."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated, NamedTuple

import pytest
import torch
import typer

import infernel
from released import RELEASES, each_release
from released.interface import breaks, describe_command, describe_names, describe_object, describe_schema


@each_release
def test_everything_released_is_still_offered(release, tmp_path):
    command = sys.executable, Path(__file__).with_name("interface.py"), release / "interface.json", tmp_path / "today"
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    released, today = (json.loads(path.read_text()) for path in command[2:])
    assert "\n".join(breaks(released, today)) == ""


def test_a_name_that_goes_is_noticed(monkeypatch):
    released = json.loads((RELEASES[0] / "interface.json").read_text())
    released = {key: value for key, value in released.items() if key.startswith("infernel:")}
    monkeypatch.delattr(infernel.Communicator, "check")
    monkeypatch.delattr(infernel.packing, "pack_awq")
    monkeypatch.setattr(infernel, "__all__", [name.replace("rms_norm", "rmsnorm") for name in infernel.__all__])
    names = [line.split()[0] for line in breaks(released, describe_names(released))]
    assert names == ["infernel:", "infernel:Communicator.check", "infernel:packing.pack_awq"]


def is_break(old, new):
    return bool(breaks({"it": old}, {"it": new}))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y, eps=1, *, out=None: 0, False),
        (lambda x, y=None, eps=1, new=0, *, newer=0, out=None: 0, False),
        (lambda x, y, eps=1, out=None, **options: 0, False),
        (lambda y, x, eps=1, *, out=None: 0, True),
        (lambda x, y, epsilon=1, *, out=None: 0, True),
        (lambda x, y, eps=10, *, out=None: 0, True),
        (lambda x, y, eps, *, out=None: 0, True),
        (lambda x, y, new=0, eps=1, *, out=None: 0, True),
        (lambda x, y, *, eps=1, out=None: 0, True),
        (lambda x, /, y, eps=1, *, out=None: 0, True),
        (lambda x, y, eps=1, *, out=None, new: 0, True),
        (lambda x, y, eps=1: 0, True),
        (None, True),
    ],
)
def test_a_signature_may_only_grow(function, expected):
    assert is_break(describe_object(lambda x, y, eps=1, *, out=None: 0), describe_object(function)) == expected


def test_a_tuple_may_not_grow():
    class Pair(NamedTuple):
        first: int

    class Longer(NamedTuple):
        first: int
        second: int = 0

    assert is_break(describe_object(Pair), describe_object(Longer))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("Tensor x, Tensor(a7!) out, float eps=1.0", False),
        ("Tensor x, Tensor(a1!) out, float eps, Tensor? new=None, int[] sizes=[1, 2]", False),
        ("Tensor x, Tensor(a1!) out, float eps, Tensor? new", True),
        ("Tensor x, Tensor(a1!) out, float epsilon", True),
        ("Tensor x, Tensor(a1!) out, int eps", True),
        ("Tensor(a0!) out, Tensor x, float eps", True),
        ("Tensor(a0!) x, Tensor(a1!) out, float eps", True),
        ("Tensor x, Tensor(a1!) out", True),
    ],
)
def test_a_schema_may_only_gain_trailing_defaults(arguments, expected):
    texts = "Tensor x, Tensor(a1!) out, float eps", arguments
    assert is_break(*(describe_schema(torch._C.parse_schema(f"a::b({text}) -> ()")) for text in texts)) == expected


def test_flags_may_only_be_added():
    def describe(function):
        app = typer.Typer(add_completion=False)
        app.command()(function)
        return describe_command("run", typer.main.get_command(app))

    def released(top_k: Annotated[int, typer.Option(min=1)] = 5): ...
    def grown(new: bool = False, top_k: Annotated[int, typer.Option(min=0)] = 5): ...
    def renamed(topk: Annotated[int, typer.Option(min=1)] = 5): ...
    def other_default(top_k: Annotated[int, typer.Option(min=1)] = 6): ...
    def narrower(top_k: Annotated[int, typer.Option(min=1, max=9)] = 5): ...
    def demanding(new: str, top_k: Annotated[int, typer.Option(min=1)] = 5): ...

    assert not breaks(describe(released), describe(grown))
    for function in renamed, other_default, narrower, demanding:
        assert breaks(describe(released), describe(function))
