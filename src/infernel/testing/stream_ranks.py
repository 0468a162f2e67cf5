"""All-reduce ranks as streams of one process, which run at once on one GPU; processes would take turns.

Streams that share a hardware queue can hold each other up, so set `CUDA_DEVICE_MAX_CONNECTIONS=32` before CUDA
starts. Nothing may wait for the GPU between one rank's launch and the last one's: allocate beforehand, and `warm`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from infernel.comm.peers import ROW_BYTES, Peers, identify_gpu, share_of_sms
from infernel.comm.reduce import HEADER_BYTES

Step = Callable[[Peers, Tensor], object]
"""Makes one rank's calls, given its context and the row of the staging buffers."""

TABLE_ROWS = 64


class StreamRanks:
    def __init__(self, world_size: int, max_bytes: int, timeout: float) -> None:
        self.max_bytes = max_bytes
        self.streams = [torch.cuda.Stream() for _ in range(world_size)]
        self._memory = [
            torch.zeros(HEADER_BYTES + 2 * max_bytes, dtype=torch.uint8, device="cuda") for _ in range(world_size)
        ]
        workspaces = [memory.data_ptr() for memory in self._memory]
        tables = torch.empty(world_size, TABLE_ROWS * ROW_BYTES, dtype=torch.uint8, device="cuda")
        share = share_of_sms([identify_gpu(tables.device)] * world_size)
        self.peers = [Peers(workspaces, rank, table, timeout, sm_share=share) for rank, table in enumerate(tables)]
        staging = [workspace + HEADER_BYTES + max_bytes for workspace in workspaces]
        self._staging = [peers.register(staging) for peers in self.peers]

    def warm(self, step: Step) -> None:
        """Loads the kernel of a step with one call, by making it on a spare rank that gives up at once."""
        spare = StreamRanks(len(self.peers), self.max_bytes, timeout=1e-6)
        step(spare.peers[0], spare._staging[0])
        torch.cuda.synchronize()

    def run(self, step: Step) -> None:
        for stream, peers, staging in zip(self.streams, self.peers, self._staging, strict=True):
            with torch.cuda.stream(stream):
                step(peers, staging)

    def capture(self, step: Step) -> Callable[[], None]:
        """Captures a graph for each rank, and returns what replays them all."""
        graphs = [torch.cuda.CUDAGraph() for _ in self.peers]

        def record(peers: Peers, staging: Tensor) -> None:
            graphs[peers.rank].capture_begin()
            try:
                step(peers, staging)
            finally:
                graphs[peers.rank].capture_end()

        self.run(record)
        torch.cuda.synchronize()
        return lambda: self.run(lambda peers, staging: graphs[peers.rank].replay())

    def finish(self) -> None:
        """Waits for all ranks, and raises if one gave up."""
        torch.cuda.synchronize()
        for peers in self.peers:
            peers.check()
