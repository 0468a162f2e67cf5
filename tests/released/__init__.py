"""The two promises: programs written for a release keep working, and what they stored keeps opening.

`record.py` makes a folder for each release, and the tests hold today's code to every folder. They use released names
only. When one fails, mend the code: neither a test nor a folder changes to let it pass.
"""

from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
assert RELEASES

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
