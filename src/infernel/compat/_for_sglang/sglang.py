"""What `import sglang` finds under `python -m infernel.compat`. It gives its place to the real package.

SGLang 0.4.8 first needs private names of Triton 3.3 and PyTorch 2.7, which the releases that infernel runs on lack.
"""

import importlib
import os
import sys

import torch
import triton.runtime.cache


def _restore_names() -> None:
    for kind in "cache", "dump", "override":
        if not hasattr(triton.runtime.cache, name := f"default_{kind}_dir"):
            setattr(triton.runtime.cache, name, lambda kind=kind: triton.knobs.cache.get_triton_dir(kind))
    # It chooses sgl-kernel's CPU ops, which infernel does not provide.
    vars(torch._C._cpu).setdefault("_is_amx_tile_supported", lambda: False)


def _import_the_real_one() -> None:
    folder = os.path.dirname(__file__)
    del sys.modules[__name__]
    place = sys.path.index(folder)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    try:
        importlib.import_module(__name__)
    finally:
        sys.path.insert(place, folder)  # A spawned worker starts with its parent's path.


_restore_names()
_import_the_real_one()
