"""One rank's view of the memory that it shares with the others."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infernel.comm.ipc import Mappings, driver_for
from infernel.comm.reduce import MAX_RANKS, SOURCE_UNREGISTERED, AllReduce, check_ranks, check_timeout, run_all_reduce
from infernel.comm.tuning import ALL_REDUCE
from infernel.runtime.backend import TritonBackend, use_backend
from infernel.runtime.checks import FLOATS, require
from infernel.runtime.tracing import is_traced

# Seconds. Ranks drift apart by as long as one of them takes to compile a kernel or capture a graph.
DEFAULT_TIMEOUT = 60.0
# Seconds, for ranks that have just met on the host with their kernels loaded.
PROBE_TIMEOUT = 5.0
PROBE_BYTES = 128
ROW_BYTES = 8 * MAX_RANKS


class CommunicationError(RuntimeError):
    """A collective did not complete. Whatever made the call cannot be used again."""


class Gpu(NamedTuple):
    uuid: str
    """Unlike its index, it is the same in every process."""
    sm_count: int


def identify_gpu(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    facts: Any = torch.cuda.get_device_properties(device)
    return Gpu(str(facts.uuid), facts.multi_processor_count)


def share_of_sms(gpus: Sequence[Gpu | None]) -> int | None:
    """The fewest SMs that a rank has to itself, from every rank's `identify_gpu`."""
    return min((max(gpu.sm_count // gpus.count(gpu), 1) for gpu in gpus if gpu), default=None)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Peers:
    """Reduces buffers whose addresses on all ranks are a row of a table on the device. It never talks to a peer's host.

    Args:
        workspaces: Each rank's, as addresses in this process: `HEADER_BYTES` of zeros, then room for a message.
        rank: This one's index among them.
        table: Memory for the rows, `ROW_BYTES` each. They are handed out in order and never reused.
        timeout: Seconds that a kernel waits for the others.
        mappings: What `workspaces` were mapped with, if `close` is to unmap them.
        sm_share: From `share_of_sms`. Ranks that run at once on one GPU need it.
    """

    def __init__(
        self,
        workspaces: Sequence[int],
        rank: int,
        table: Tensor,
        timeout: float,
        mappings: Mappings | None = None,
        sm_share: int | None = None,
    ) -> None:
        check_ranks(rank, len(workspaces))
        check_timeout(timeout)
        self.rank, self.world_size, self.timeout, self.device = rank, len(workspaces), timeout, table.device
        self.mappings, self.sm_share = mappings or Mappings(self.device), sm_share
        self.buffers: list[Tensor] = []
        """Those whose addresses the kernels have, which must not be freed under them."""
        # The kernel writes this and the host reads it, so a failure is seen without waiting for the GPU.
        failure = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=table.is_cuda)
        self._failure = failure.numpy()
        self._workspaces = torch.tensor([*self._row(workspaces), failure.data_ptr()], device=self.device)
        whole_rows = table.view(-1).view(torch.uint8)[: table.nbytes // ROW_BYTES * ROW_BYTES]
        # A zero address tells the kernel that its row has not been filled in.
        self._table = whole_rows.view(torch.int64).view(-1, MAX_RANKS)
        with torch.inference_mode():
            self._table.zero_()
        self._rows_used = 0
        self._registered: dict[int, Tensor] = {}
        self._captured: list[tuple[int, int]] = []
        if table.is_cuda:
            self._load_kernels()

    def _load_kernels(self) -> None:
        """Prepares both algorithms for aligned messages, and launches nothing.

        Otherwise a first call would do so while its peers spin, and loading can wait for the whole GPU.
        """
        backend = TritonBackend()
        config = ALL_REDUCE[backend.target_for(self.device)][self.world_size]
        tables, who = (self._workspaces, self._workspaces[:MAX_RANKS]), (self.rank, self.world_size)
        for dtype, size in product(FLOATS, {16, config.two_shot_bytes or 16}):
            x, out = torch.empty(2, size // dtype.itemsize, dtype=dtype, device=self.device)
            backend.prepare(AllReduce(*tables, x, out, *who, True, self.timeout, None, None, 0.0, 0.0))
        self.wait()

    def _row(self, addresses: Sequence[int]) -> list[int]:
        require(len(addresses) == self.world_size, "addresses", f"be {self.world_size}, one a rank", len(addresses))
        for address in addresses:
            require(address > 0 and address % 16 == 0, "a shared address", "be a positive multiple of 16", hex(address))
        return [*addresses, *[0] * (MAX_RANKS - len(addresses))]

    def _free_row(self) -> Tensor:
        if self._rows_used == len(self._table):
            raise RuntimeError(f"the address table is full: it has {len(self._table)} rows of {ROW_BYTES} bytes")
        return self._table[self._rows_used]

    def register(self, addresses: Sequence[int]) -> Tensor:
        """Stores where one buffer is on each rank, and returns that row."""
        row = self._free_row()
        # The table may have been made in that mode, and then can be written in no other.
        with torch.inference_mode():
            row.copy_(torch.tensor(self._row(addresses), device="cpu"))
        self._rows_used += 1
        self._registered[addresses[self.rank]] = row
        return row

    def launch(
        self,
        sources: Tensor,
        x: Tensor,
        out: Tensor,
        stages: bool = True,
        weight: Tensor | None = None,
        residual: Tensor | None = None,
        eps: float = 0.0,
        weight_offset: float = 0.0,
    ) -> None:
        """Reduces through a row whose buffers the caller knows to be large enough. See `AllReduce`."""
        if not is_traced():
            self.check()
        who, norm = (self.rank, self.world_size), (weight, residual, eps, weight_offset)
        run_all_reduce(self._workspaces, sources, x, out, *who, stages, self.timeout, *norm, self.sm_share)

    def probe(self, sources: Tensor) -> str | None:
        """Sums `PROBE_BYTES` through a row of staging buffers, and says what went wrong if anything did.

        A driver can map memory that a peer's loads and stores never reach. All ranks call this together.
        """
        size, problem = PROBE_BYTES // 4, None
        values = torch.arange(1, 2 * self.world_size * size + 1, dtype=torch.float32, device="cpu")
        usual, self.timeout = self.timeout, PROBE_TIMEOUT
        try:
            # The second sum shows a stale read. The backend is named, since a warm-up's would launch nothing.
            with use_backend("triton"):
                for inputs in values.view(2, self.world_size, size):
                    x = inputs[self.rank].to(self.device, copy=True)
                    self.launch(sources, x, x)
                    total = x.cpu()
                    if self._failure[0]:
                        return f"a test sum over the mapped memory did not end within {PROBE_TIMEOUT:g} s"
                    if not total.equal(inputs.sum(0)):
                        problem = "a test sum over the mapped memory came out wrong"
        finally:
            self.timeout = usual
        return problem

    def reduce(self, x: Tensor, out: Tensor, staging: int | None = None) -> None:
        """Reduces a copy of `x` in the registered buffer at `staging`, or else `x` where it is.

        That needs `x` registered, except during graph capture: then the call gets a row of its own, which
        `register_captured` fills in.
        """
        stages = staging is not None
        source = x.data_ptr() if staging is None else staging
        if not x.numel():
            return self.launch(self._workspaces, x, out, stages)
        if abs(out.data_ptr() - source) < x.nbytes:
            raise ValueError(f"out must not overlap the buffer that the peers read, at {source:#x}")
        # A captured input may repeat an address here and not on a peer, so it is never looked up.
        if is_capturing(self.device) and not (stages and source in self._registered):
            require(source % 16 == 0, "a captured input", "be aligned to 16 bytes", hex(source))
            self.launch(self._free_row(), x, out, stages)
            self._captured.append((self._rows_used, source))
            self._rows_used += 1
        elif source in self._registered:
            self.launch(self._registered[source], x, out, stages)
        else:
            raise ValueError(f"the buffer at {source:#x} must be registered before it is reduced outside a graph")

    def export_captured(self) -> list[tuple[bytes, int]]:
        """A handle and an offset for each captured input that is not registered yet."""
        return [driver_for(self.device).export(address) for _, address in self._captured]

    def register_captured(self, exports: Sequence[Sequence[tuple[bytes, int]]]) -> None:
        """Takes every rank's `export_captured`, in rank order. The graphs may be replayed after this."""
        counts = [len(entries) for entries in exports]
        expected = [len(self._captured)] * self.world_size
        require(counts == expected, "the ranks' numbers of captured buffers", f"be {expected}", counts)
        rows = [
            self._row(self.mappings.addresses(own, self.rank, list(entries)))
            for (_, own), *entries in zip(self._captured, *exports, strict=True)
        ]
        if rows:
            places = torch.tensor([row for row, _ in self._captured], device=self.device)
            with torch.inference_mode():
                self._table[places] = torch.tensor(rows, device=self.device)
            self.wait()
        self._captured.clear()

    def check(self) -> None:
        """Raises if a call that has run so far failed."""
        if self._failure[0]:
            missing = f"a rank did not arrive within {self.timeout:g} s, came with another size, or gave up"
            unregistered = "its graph was replayed before the graph's buffers were registered"
            reason = unregistered if self._failure[0] == SOURCE_UNREGISTERED else missing
            raise CommunicationError(f"an all-reduce on rank {self.rank} failed and left NaN in its output: {reason}")

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def close(self) -> None:
        """Waits for the calls in flight, then unmaps the peers' memory."""
        self.wait()
        self.mappings.close()
