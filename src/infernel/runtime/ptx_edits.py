"""Gives Gluon kernels a few of Hopper's instructions that Triton cannot emit, by editing its PTX.

Inline PTX can name neither a buffer in shared memory nor a TMA descriptor. Triton 3.6 has no multicast, and later
releases make a cluster one program, with every layout spread over it. None has a WGMMA whose width is not a power of
two. So a kernel leaves the comments below in its PTX, and is an `EditedKernel`.
"""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
from triton.compiler import make_backend
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.runtime.cache import get_cache_manager

KNOWN_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")

PAIRS = "// edit: pairs"
"""Programs 2i and 2i + 1 are a cluster. The binary says so, so any launch makes them, and its grid must be even."""
MIRROR = "// edit: mirror"
"""Every plain arrival at an mbarrier is also made at the other program's. Those that await bytes or copies are not."""
MULTICAST = "// edit: multicast"
"""The next TMA load writes to both programs, and counts its bytes on the mbarrier of each."""
ADDRESS = "// edit: address"
"""After `mov.u32 _, 0;`. The TMA load before is dropped, and that register gets the address of its target."""
NARROW = "// edit: narrow to "
"""And a width. Every WGMMA computes only so many columns, and the rest of its accumulator holds garbage."""

# No label or other load lies between a load and its comment.
_BETWEEN = r"(?P<between>(?:(?!\$L__BB|cp\.async\.bulk)[\s\S])*?)"
_LOAD = r"cp\.async\.bulk\.tensor\.2d\.shared::\w+\.global\.mbarrier::complete_tx::bytes "
_MULTICAST_LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
_ARRIVAL = r"(?P<guard>@%\w+) mbarrier\.arrive\.shared(?:::cta)?\.b64 _, \[(?P<barrier>[^\]]*)\];"
_ARRIVAL_AT_BOTH = r"""\g<0>
{
.reg .b32 other;
mov.u32 other, %cluster_ctarank;
xor.b32 other, other, 1;
mapa.shared::cluster.u32 other, \g<barrier>, other;
\g<guard> mbarrier.arrive.shared::cluster.b64 _, [other];
}"""


def can_edit_ptx() -> bool:
    return triton.__version__.startswith(KNOWN_RELEASES) and not triton.knobs.compilation.store_binary_only


def _replaced(ptx: str, what: str, pattern: str, edit: str | Callable[[re.Match[str]], str], expected: int) -> str:
    """One missed instruction could hang the GPU, so PTX of an unknown form raises."""
    ptx, count = re.subn(pattern, edit, ptx)
    if count != expected or not count:
        raise RuntimeError(f"cannot edit this Triton's PTX: {count} of {expected} {what} have the known form")
    return ptx


def _narrowed(ptx: str, width: int) -> str:
    def edit(wgmma: re.Match[str]) -> str:
        return f"{wgmma[1]}{width}{wgmma[2]}{{{','.join(wgmma[3].split(',')[: width // 2])}}}"

    pattern = rf"(wgmma\.mma_async\.sync\.aligned\.m64n){1 << width.bit_length()}(k\S+ )\{{([^}}]*)\}}"
    return _replaced(ptx, "WGMMAs", pattern, edit, ptx.count("wgmma.mma_async"))


def edited_ptx(ptx: str) -> str:
    if PAIRS in ptx:
        edit = r"\g<0>\n.explicitcluster\n.reqnctapercluster 2, 1, 1"
        ptx = _replaced(ptx, "entries", r"\.(?:reqntid|maxntid) .*", edit, 1)
    if MIRROR in ptx:
        arrivals = re.findall(r"(?<!\.)mbarrier\.arrive\.(?!expect_tx)", ptx)
        ptx = _replaced(ptx, "arrivals", _ARRIVAL, _ARRIVAL_AT_BOTH, len(arrivals))
    if count := ptx.count(MULTICAST):
        pattern = rf"{MULTICAST}{_BETWEEN}{_LOAD}(?P<operands>[^;]*);"
        ptx = _replaced(ptx, "multicast loads", pattern, rf"\g<between>{_MULTICAST_LOAD} \g<operands>, 3;", count)
    if count := ptx.count(ADDRESS):
        pattern = rf"@%\w+ {_LOAD}\[(?P<target>[^\]]*)\][^;]*;{_BETWEEN}mov\.u32 (?P<result>%\w+), 0; {ADDRESS}"
        ptx = _replaced(ptx, "addresses", pattern, r"\g<between>mov.u32 \g<result>, \g<target>;", count)
    if narrow := re.search(rf"{NARROW}(\d+)", ptx):
        ptx = _narrowed(ptx, int(narrow[1]))
    return ptx


def _compile(source: Any, **options: Any) -> Any:
    """Triton's cache on disk keeps both binaries, under different keys."""
    kernel = triton.compile(source, **options)
    if not source.constants[source.fn.arg_names.index("EDITS_PTX"),]:
        return kernel
    if "ptx" not in kernel.asm:
        raise RuntimeError(f"{kernel.name} needs its PTX, which TRITON_STORE_BINARY_ONLY discards")
    ptx, metadata = edited_ptx(kernel.asm["ptx"]), kernel.metadata
    cache, name = get_cache_manager(hashlib.sha256((kernel.hash + ptx).encode()).hexdigest()), f"{kernel.name}.cubin"
    if path := cache.get_file(name):
        cubin = Path(path).read_bytes()
    else:
        # The metadata holds the compiler's options.
        cubin = make_backend(metadata.target).make_cubin(ptx, {}, metadata, metadata.target.arch)
        cache.put(cubin, name)
    kernel.asm.update(ptx=ptx, cubin=cubin)
    kernel.kernel = cubin
    return kernel


class EditedKernel(GluonJITFunction):
    """In place of `gluon.jit`, for a kernel with a parameter `EDITS_PTX`. Where that is true, its PTX is edited.

    Every kernel in Triton's cache in memory comes from `compile`, so no way of launching finds an unedited one.
    """

    # Triton assigns its own function to this, once for each device.
    compile = property(lambda self: _compile, lambda self, value: None)
