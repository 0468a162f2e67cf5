"""All-reduce over a `torch.distributed` process group."""

import socket
import warnings
from contextlib import nullcontext
from numbers import Real
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from infernel.comm import ipc
from infernel.comm.peers import DEFAULT_TIMEOUT, PROBE_BYTES, ROW_BYTES, Peers, identify_gpu, is_capturing, share_of_sms
from infernel.comm.reduce import HEADER_BYTES, MAX_RANKS, MAX_ROW_BYTES, check_message, check_timeout
from infernel.norm.rms import RmsNorm, rms_norm
from infernel.runtime.backend import TritonBackend, backend_for
from infernel.runtime.checks import require, require_tensor
from infernel.runtime.plan import ceil_div
from infernel.runtime.tracing import is_traced

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def node_name() -> str:
    """Containers on different machines can share a host name, but not a boot id."""
    return socket.gethostname() + (_BOOT_ID.read_text() if _BOOT_ID.exists() else "")


def sum_over_group(x: Tensor, out: Tensor, group: "dist.ProcessGroup | None") -> None:
    """The group's own all-reduce, on a checked message."""
    if not x.numel():
        return
    with nullcontext() if is_traced() else torch.inference_mode(out.is_inference()):
        source, target = (tensor.detach().as_strided((x.numel(),), (1,)) for tensor in (x, out))
        _sum_flat(source, target, group)


def _sum_flat(x: Tensor, out: Tensor, group: "dist.ProcessGroup | None") -> None:
    if not x.is_cpu and f"{x.device.type}:gloo" not in dist.get_backend_config(group):
        dist.all_reduce(out.copy_(x), group=group)
        return
    if is_capturing(x.device):
        raise RuntimeError(f"a message of {x.nbytes} bytes goes over gloo here, which a CUDA graph cannot capture")
    # gloo would round a 16-bit sum after every rank.
    total = x.to("cpu", torch.float32, copy=True)
    dist.all_reduce(total, group=group)
    out.copy_(total)


def warn_of_fallback(problems: list[str | None]) -> None:
    """Takes what each rank has found wrong with the shared memory."""
    reason = next(f"rank {rank}: {text}" for rank, text in enumerate(problems) if text)
    warnings.warn(f"every all-reduce goes to the process group's backend ({reason})", stacklevel=4)


class Communicator:
    """Sums tensors over the ranks of a process group, with the same bits on every rank.

    Messages of up to `max_bytes` between at most 8 GPUs of one node go through infernel's kernels, which read the
    peers' memory. They can be captured in CUDA graphs with no further step. All others go to the group's backend.
    So do all messages, after a warning, if the memory cannot be mapped or a test sum over it fails.

    Making one, each call, and closing it are collectives: all ranks do them in the same order, with the same shapes,
    dtypes and layouts. Calls run on the current stream, and must not run concurrently with each other.

    Args:
        group: The default group if absent.
        device: Where this rank's tensors are. The current GPU by default, or the CPU if there is none.
        max_bytes: The largest message for the kernels. Twice that is allocated. 0 turns them off.
        timeout: Seconds that a kernel waits for the other ranks. After that it fills its output with NaN, and the
            next call raises `CommunicationError`. `math.inf` waits for ever.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        *,
        max_bytes: int = 8 * 2**20,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        require(isinstance(max_bytes, Real) and max_bytes >= 0, "max_bytes", "be 0 or more", repr(max_bytes))
        # More than any GPU has, and still a size that its driver can refuse.
        max_bytes = int(min(max_bytes, 2**60))
        check_timeout(timeout)
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("a Communicator needs torch.distributed.init_process_group to have been called")
        self.group, self.rank, self.world_size = group, dist.get_rank(group), dist.get_world_size(group)
        require(self.rank >= 0, "group", "include this process", "one without it")
        self.device = torch.empty(0, device=device or ipc.default_device()).device
        self.max_bytes = 0
        """The largest message that the kernels take, or 0 if these ranks cannot use them."""
        self._peers: Peers | None = None
        self._is_closed = False
        offers = self._gather((node_name(), self.device.type, max_bytes, self._runs_kernels()))
        sizes = [offer[2] for offer in offers]
        require(len(set(sizes)) == 1, "max_bytes", "be the same on all ranks", sizes)
        if len(set(offers)) == 1 and max_bytes and self._runs_kernels() and 1 < self.world_size <= MAX_RANKS:
            self._share_memory(max_bytes, timeout)

    def _runs_kernels(self) -> bool:
        return self.device.type in ipc.DRIVERS and isinstance(backend_for(self.device), TritonBackend)

    def _gather(self, value: Any) -> list[Any]:
        values = [None] * self.world_size
        # gloo's threads could not write into tensors made in inference mode.
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1), torch.inference_mode(False):
            dist.all_gather_object(values, value, self.group)
        return values

    def _share_memory(self, max_bytes: int, timeout: float) -> None:
        """If any rank cannot, all of them warn and leave every message to the group."""
        room = ceil_div(max_bytes, PROBE_BYTES) * PROBE_BYTES
        mappings = ipc.Mappings(self.device)
        export = problem = None
        try:
            driver = ipc.driver_for(self.device)
            memory = driver.allocate(HEADER_BYTES + 2 * room)
            export = driver.export(memory.data_ptr())
        except ipc.SharingError as error:
            problem = str(error)
        exports, gpus = self._gather(export), self._gather(identify_gpu(self.device))
        if all(exports):
            try:
                workspaces = mappings.addresses(memory.data_ptr(), self.rank, exports)
                table = torch.empty(ROW_BYTES, dtype=torch.uint8, device=self.device)
                peers = Peers(workspaces, self.rank, table, timeout, mappings, share_of_sms(gpus))
                sources = peers.register([workspace + HEADER_BYTES + room for workspace in workspaces])
            except ipc.SharingError as error:
                problem = str(error)
        problems = self._gather(problem)
        if not any(problems):
            problems = self._gather(peers.probe(sources))
        if any(problems):
            mappings.close()
            # Memory must not be freed while a peer still has it mapped.
            self._gather(None)
            warn_of_fallback(problems)
            return
        self._peers, self._sources, self._memory, self.max_bytes = peers, sources, memory, max_bytes

    def _peers_for(self, x: Tensor) -> Peers | None:
        """The kernels' context, if they take this message."""
        if self._is_closed:
            raise RuntimeError("the communicator is closed")
        require_tensor("x", x)
        fits = x.numel() * x.element_size() <= self.max_bytes
        return self._peers if fits and (is_traced() or self._runs_kernels()) else None

    def all_reduce(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        """The sum of every rank's `x`.

        The kernels add in fp32 and in rank order, and round once. gloo adds in fp32, and NCCL as it chooses.

        Args:
            x: fp16, bf16 or fp32, of any shape, filling its memory without gaps.
            out: Laid out like `x`, and is `x` or shares no memory with it. Allocated if absent.
        """
        peers = self._peers_for(x)
        if out is None:
            out = torch.empty_like(x)
        if peers is not None:
            peers.launch(self._sources, x, out)
            return out
        for name, tensor in ("x", x), ("out", out):
            require_tensor(name, tensor)
            require(tensor.device == self.device, name, f"be on {self.device}", tensor.device)
        check_message(x, out)
        if not is_traced():
            self.check()
        sum_over_group(x, out, self.group)
        return out

    def all_reduce_rms_norm(
        self,
        x: Tensor,
        weight: Tensor,
        eps: float = 1e-6,
        *,
        residual: Tensor | None = None,
        weight_offset: float = 0.0,
        out: Tensor | None = None,
    ) -> Tensor:
        """`rms_norm(all_reduce(x), ...)`, with the arguments of `rms_norm`. The sum is rounded to its dtype first.

        It is one kernel if the kernels take `x`, its rows have at most 16 KiB, and all tensors are contiguous.
        """
        peers = self._peers_for(x)
        if out is None:
            out = torch.empty_like(x)
        named = {"x": x, "weight": weight, "out": out} | ({} if residual is None else {"residual": residual})
        is_contiguous = True
        for name, tensor in named.items():
            require_tensor(name, tensor)
            is_contiguous &= tensor.is_contiguous()
        if peers is not None and is_contiguous and weight.numel() * x.element_size() <= MAX_ROW_BYTES:
            peers.launch(self._sources, x, out, True, weight, residual, eps, weight_offset)
            return out
        RmsNorm(x, weight, residual, out, eps, weight_offset).check()
        total = self.all_reduce(x.contiguous())
        return rms_norm(total, weight, eps, residual=residual, weight_offset=weight_offset, out=out)

    def check(self) -> None:
        """Raises `CommunicationError` if a kernel has given up. It does not wait for the GPU.

        Eager calls check by themselves. Call this after reading the results of a replayed graph or compiled code.
        """
        if self._peers is not None:
            self._peers.check()

    def close(self) -> None:
        """Waits for the calls in flight, frees the shared memory, and raises if one of them failed.

        Graphs that hold its calls must not be replayed afterwards.
        """
        self._close(together=True)

    def _close(self, together: bool) -> None:
        peers, self._peers, self._is_closed = self._peers, None, True
        if peers is None:
            return
        peers.close()
        if together:
            peers.check()
            # Memory must not be freed while a peer still has it mapped.
            self._gather(None)
            del self._memory

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # After an error the other ranks may never come.
        self._close(together=kind is None)
