"""Small outputs of other libraries' binaries, as an oracle that shares no code with infernel.

Each module here lists `RECORDINGS`. `python tests/recorded/record.py`, on a GPU with the peers installed, saves
their inputs and the peers' outputs under `data/`; `test_recorded.py` replays them anywhere.
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

DATA = Path(__file__).parent / "data"


@dataclass(frozen=True)
class Recording:
    name: str
    make: Callable
    """From `Inputs` to keyword arguments, which both of the following take."""
    peer: Callable
    ours: Callable
    outputs: tuple[str, ...]
    """The arguments to compare afterwards. `result` is the return value."""
    tolerances: Mapping
    dtype: torch.dtype = torch.bfloat16

    def run(self, function, arguments):
        returned = function(**arguments)
        values = arguments | {"result": returned}
        return {
            f"{name}[{index}]": tensor
            for name in self.outputs
            for index, tensor in enumerate(values[name] if isinstance(values[name], list | tuple) else [values[name]])
        }


def recordings_by_module():
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "record"]
    return {name: importlib.import_module(f"{__name__}.{name}").RECORDINGS for name in names}
