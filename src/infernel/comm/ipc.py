"""Shares device memory between processes, through the GPU maker's own Python bindings."""

import ctypes
import importlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from infernel.runtime.checks import require
from infernel.runtime.plan import ceil_div

HANDLE_BYTES = 64
# A handle exposes whole pages, so an allocation that is to be shared fills its own.
_PAGE_BYTES = 2 * 2**20
_LAZY_PEER_ACCESS = 1
_HIP_UNCACHED = 3
_unfreed: list[tuple["_Cuda", int]] = []


class SharingError(RuntimeError):
    """Memory cannot be allocated, exported or mapped."""


class Driver(ABC):
    """Set-up calls for one device. Each waits for the device, so none can be captured in a graph."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def allocate(self, size: int) -> Tensor:
        """Zeroed int8 `[size]` at the start of an allocation of its own, which is freed with the tensor."""

    @abstractmethod
    def export(self, address: int) -> tuple[bytes, int]:
        """The handle of the allocation that holds `address`, and how far into it that lies."""

    @abstractmethod
    def open(self, handle: bytes) -> int:
        """Maps another process's allocation, and returns its address here."""

    @abstractmethod
    def close(self, address: int) -> None:
        """Undoes `open`."""


@dataclass(eq=False)
class _Allocation:
    __cuda_array_interface__: dict[str, Any]


class _Cuda(Driver):
    package, module = "cuda-bindings", "cuda.bindings.driver"
    free, find_range, get_handle = "cuMemFree", "cuMemGetAddressRange", "cuIpcGetMemHandle"
    open_handle, close_handle = "cuIpcOpenMemHandle", "cuIpcCloseMemHandle"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        try:
            self.api = importlib.import_module(self.module)
        except ImportError:
            raise SharingError(f"sharing GPU memory needs the {self.package} package") from None

    def call(self, name: str, *arguments: Any) -> list[Any]:
        with torch.cuda.device(self.device):
            # This also gives the calling thread a context, which the driver's own calls do not.
            torch.cuda.synchronize()
            status, *results = getattr(self.api, name)(*arguments)
        if int(status):
            raise SharingError(f"{name} failed with {status.name}")
        return results

    def reserve(self, size: int) -> int:
        return int(self.call("cuMemAlloc", size)[0])

    def new_handle(self) -> Any:
        return self.api.CUipcMemHandle()

    def address_of(self, handle: Any) -> int:
        """Where the handle's bytes are. Newer bindings have no other way to them."""
        return handle.getPtr()

    def allocate(self, size: int) -> Tensor:
        address = self.reserve(ceil_div(size, _PAGE_BYTES) * _PAGE_BYTES)
        owner = _Allocation({"shape": (size,), "typestr": "|i1", "data": (address, False), "version": 2})
        weakref.finalize(owner, self.release, address).atexit = False
        tensor = torch.as_tensor(owner, device=self.device).zero_()
        torch.cuda.synchronize(self.device)
        return tensor

    def release(self, address: int) -> None:
        """Freeing would break a graph capture, so if the garbage collector calls this in one, a later call does it."""
        _unfreed.append((self, address))
        while _unfreed and not torch.cuda.is_current_stream_capturing():
            driver, address = _unfreed.pop()
            driver.call(driver.free, address)

    def export(self, address: int) -> tuple[bytes, int]:
        try:
            base = int(self.call(self.find_range, address)[0])
            (handle,) = self.call(self.get_handle, base)
        except SharingError as error:
            raise SharingError(
                f"cannot share the memory at {address:#x}: {error}. Memory from PyTorch's expandable segments or "
                "its cudaMallocAsync backend cannot be shared; see PYTORCH_CUDA_ALLOC_CONF"
            ) from None
        return ctypes.string_at(self.address_of(handle), HANDLE_BYTES), address - base

    def open(self, handle: bytes) -> int:
        native = self.new_handle()
        ctypes.memmove(self.address_of(native), handle, HANDLE_BYTES)
        return int(self.call(self.open_handle, native, _LAZY_PEER_ACCESS)[0])

    def close(self, address: int) -> None:
        self.call(self.close_handle, address)


class _Hip(_Cuda):
    package, module = "hip-python", "hip.hip"
    free, find_range, get_handle = "hipFree", "hipMemGetAddressRange", "hipIpcGetMemHandle"
    open_handle, close_handle = "hipIpcOpenMemHandle", "hipIpcCloseMemHandle"

    def reserve(self, size: int) -> int:
        # Signals from another GPU are not seen through an MI200's cache.
        return int(self.call("hipExtMallocWithFlags", size, _HIP_UNCACHED)[0])

    def new_handle(self) -> Any:
        return self.api.hipIpcMemHandle_t()

    def address_of(self, handle: Any) -> int:
        return int(handle)


DRIVERS: dict[str, Callable[[torch.device], Driver]] = {"cuda": _Hip if torch.version.hip else _Cuda}


def driver_for(device: torch.device) -> Driver:
    if device.type not in DRIVERS:
        raise SharingError(f"only GPU memory can be shared, got memory on {device}")
    return DRIVERS[device.type](device)


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


class Mappings:
    """Other processes' allocations, each mapped once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._opened: dict[bytes, int] = {}

    def addresses(self, own: int, rank: int, exports: list[tuple[bytes, int]]) -> list[int]:
        """Where each rank's buffer is in this process, from every rank's `Driver.export` of it."""
        return [own if peer == rank else self._open(handle) + offset for peer, (handle, offset) in enumerate(exports)]

    def _open(self, handle: bytes) -> int:
        require(len(handle) == HANDLE_BYTES, "handles", f"have {HANDLE_BYTES} bytes each", len(handle))
        if handle not in self._opened:
            self._opened[handle] = driver_for(self.device).open(handle)
        return self._opened[handle]

    def close(self) -> None:
        while self._opened:
            driver_for(self.device).close(self._opened.popitem()[1])
