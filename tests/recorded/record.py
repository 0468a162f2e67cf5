"""Records the peers. Usage: record.py [FOLDER [MODULE ...]]"""

import copy
import lzma
import sys
import traceback
from pathlib import Path

import torch

from infernel.testing.inputs import Inputs

sys.path[0] = str(Path(__file__).parent.parent)
from recorded import DATA, recordings_by_module  # noqa: E402


def record(recording):
    arguments = recording.make(Inputs("cuda", recording.dtype))
    before = copy.deepcopy(arguments)
    outputs = recording.run(recording.peer, arguments)
    return {"arguments": before, "outputs": {name: tensor.clone() for name, tensor in outputs.items()}}


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else DATA
    failures = 0
    for module, recordings in recordings_by_module().items():
        if module in sys.argv[2:] or not sys.argv[2:]:
            saved = {}
            for recording in recordings:
                try:
                    saved[recording.name] = record(recording)
                except Exception:
                    print(f"{module}, {recording.name}: {traceback.format_exc(limit=-1)}")
                    failures += 1
            with lzma.open(folder / f"{module}.pt.xz", "wb") as file:
                torch.save(saved, file)
    sys.exit(failures)
