"""The raw ops that ask about a GPU. A negative `device_id` means the current one."""

import importlib

import torch

from infernel.runtime.checks import require
from infernel.runtime.target import describe_gpu


def _index(device_id: int) -> int:
    count = torch.cuda.device_count()
    require(max(device_id, 0) < count, "device_id", f"name one of this machine's {count} GPUs", device_id)
    # This also starts the driver.
    current = torch.cuda.current_device()
    return current if device_id < 0 else device_id


def get_device_attribute(attribute: int, device_id: int) -> int:
    index = _index(device_id)
    api = importlib.import_module("hip.hip" if torch.version.hip else "cuda.bindings.driver")
    kinds = api.hipDeviceAttribute_t if torch.version.hip else api.CUdevice_attribute
    query = api.hipDeviceGetAttribute if torch.version.hip else api.cuDeviceGetAttribute
    try:
        status, value = query(kinds(attribute), index)
    except ValueError:
        status, value = True, 0
    require(not int(status), "attribute", "be the number of a device attribute that the driver knows", attribute)
    return value


def get_max_shared_memory(device_id: int) -> int:
    return describe_gpu(torch.device("cuda", _index(device_id))).shared_memory
