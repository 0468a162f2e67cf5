import io
import lzma

import pytest
import torch
from catalogue_cases import assert_within
from recorded import DATA, recordings_by_module

CASES = [
    pytest.param(module, recording, id=f"{module}-{recording.name}")
    for module, recordings in recordings_by_module().items()
    for recording in recordings
]


@pytest.mark.parametrize(("module", "recording"), CASES)
def test_agrees_with_the_peers_binary(module, recording, device):
    data = lzma.decompress((DATA / f"{module}.pt.xz").read_bytes())
    saved = torch.load(io.BytesIO(data), map_location=device)[recording.name]
    actual = recording.run(recording.ours, saved["arguments"])
    assert_within(actual, saved["outputs"], recording.tolerances)


def test_the_recordings_stay_small():
    assert sum(path.stat().st_size for path in DATA.glob("*.xz")) < 2_000_000
