"""Stands in for CUDA's shared memory and graphs, so that interpreter processes run the real protocol."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import torch

from infernel.comm import ipc, peers

_allocations = {}
_mapped = {}


class FileDriver(ipc.Driver):
    """A handle is a random file name, so it has bytes on both sides of 128."""

    def __init__(self, folder, device):
        super().__init__(device)
        self.folder = folder

    def _map(self, handle, size):
        return torch.from_file(str(self.folder / handle.hex()), shared=True, size=size, dtype=torch.int8)

    def allocate(self, size):
        if size > 2**30:
            raise ipc.SharingError("out of memory")
        handle = os.urandom(ipc.HANDLE_BYTES)
        _allocations[handle] = self._map(handle, size)
        return _allocations[handle]

    def export(self, address):
        for handle, memory in _allocations.items():
            if 0 <= address - memory.data_ptr() < len(memory):
                return handle, address - memory.data_ptr()
        raise ipc.SharingError(f"the memory at {address:#x} is not in a file")

    def open(self, handle):
        assert handle not in _allocations, "CUDA does not let a process open its own handle"
        memory = self._map(handle, (self.folder / handle.hex()).stat().st_size)
        _mapped[memory.data_ptr()] = memory
        return memory.data_ptr()

    def close(self, address):
        del _mapped[address]


class RecordedCalls:
    """Like a CUDA graph of all-reduces: their arguments are fixed, and nothing runs until a replay."""

    def __init__(self):
        self.calls = []

    @contextmanager
    def capture(self):
        with patch.multiple(peers, is_capturing=lambda _: True, run_all_reduce=lambda *call: self.calls.append(call)):
            yield

    def replay(self):
        for call in self.calls:
            peers.run_all_reduce(*call)
