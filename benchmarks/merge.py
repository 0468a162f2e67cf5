"""Joins results files of `infernel bench` from one machine. A later file's row replaces an earlier one's.

python benchmarks/merge.py first.json second.json ... merged.json
"""

import json
import sys
from pathlib import Path

from infernel.testing.results import merge_runs

if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    *sources, target = map(Path, sys.argv[1:])
    try:
        merged = merge_runs([json.loads(source.read_bytes()) for source in sources])
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    target.write_text(json.dumps(merged, indent=1) + "\n")
