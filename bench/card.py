"""Watches a GPU's memory through the driver, from a process that takes none of it."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

POLL_SECONDS = 0.02


def first_gpu() -> tuple[str, str]:
    """Its name and UUID. CUDA and NVML number the cards differently."""
    import torch

    properties = torch.cuda.get_device_properties(0)
    return properties.name, f"GPU-{properties.uuid}"


class Card:
    def __init__(self, uuid: str) -> None:
        self._nvml = ctypes.CDLL("libnvidia-ml.so.1")
        self._handle = ctypes.c_void_p()
        self._call("nvmlInit_v2")
        self._call("nvmlDeviceGetHandleByUUID", uuid.encode(), ctypes.byref(self._handle))

    def free_bytes(self) -> int:
        total_free_used = (ctypes.c_uint64 * 3)()
        self._call("nvmlDeviceGetMemoryInfo", self._handle, total_free_used)
        return int(total_free_used[1])

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[int]]:
        """Gives a list that fills with readings of the free bytes."""
        readings = [self.free_bytes()]
        done = threading.Event()

        def poll() -> None:
            while not done.wait(POLL_SECONDS):
                readings.append(self.free_bytes())

        with ThreadPoolExecutor(1) as pool:
            polling = pool.submit(poll)
            try:
                yield readings
            finally:
                done.set()
            polling.result()

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._nvml, function)(*arguments):
            raise OSError(f"{function} failed with error {code}.")
