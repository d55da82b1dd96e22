"""Joining the Ray cluster at RAY_ADDRESS, or starting one that only this machine can reach."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock
from urllib.parse import urlsplit

from fabench.errors import MachineError
from fabench.lifetime import scratch_folder, sigterm_unwinds
from fabench.runner.executors.devices import ALL, local_devices

_CONNECT_S = 10.0
_STORE_BYTES = 2**27  # beside the shipment; Ray's default is a third of the memory
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system: listen on loopback, and look up no other address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # calls from Python are timed too
}


def cluster_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS", "").strip()
    return None if address in ("", "local") else address


@contextmanager
def connected(device: str, shipped_bytes: int) -> Iterator[tuple[str, int]]:
    """Gives `cuda` or `cpu`, and how many workers of that kind `device` asks for."""
    address = cluster_address()
    with (
        mock.patch("ray._private.utils.set_sigterm_handler"),  # Ray's own would exit 1 at once
        _joined(address, device) if address else _started(device, shipped_bytes) as workers,
        sigterm_unwinds(),  # again, since Ray's core puts a handler in front that aborts after three seconds
    ):
        yield workers


@contextmanager
def private_start() -> Iterator[None]:
    """A cluster that starts within listens on loopback only, takes a token of its own, and calls nobody."""
    with mock.patch.dict(os.environ, _PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}):
        import ray  # which reads some of these as it loads

        ray._raylet.Config.initialize("")
        ray._raylet.AuthenticationTokenLoader.instance().reset_cache()
        # With the dashboard and usage reports off, Ray's API server still asks the clouds' metadata addresses where it
        # runs, and no setting stops it. Nothing here needs that server.
        with (
            mock.patch("ray._private.node.Node.start_api_server"),
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        ):
            yield


@contextmanager
def _started(device: str, shipped_bytes: int) -> Iterator[tuple[str, int]]:
    kinds, indices = zip(*(name.split(":") for name in local_devices(device)), strict=True)
    kind, count = kinds[0], len(kinds)
    with private_start(), scratch_folder("ray-", os.environ.get("RAY_TMPDIR")) as scratch:
        import ray

        if kind == "cuda" and device != ALL:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(_visible(int(index)) for index in indices)
        try:
            ray.init(
                "local",
                _temp_dir=str(scratch),
                num_cpus=count,
                num_gpus=count if kind == "cuda" else 0,
                object_store_memory=_STORE_BYTES + shipped_bytes,
                include_dashboard=False,
                logging_level=logging.ERROR,
            )
            yield kind, count
        finally:
            ray.shutdown()


@contextmanager
def _joined(address: str, device: str) -> Iterator[tuple[str, int]]:
    import ray

    if "cuda:" in device:
        raise MachineError("the cluster at RAY_ADDRESS picks its GPUs itself: give --device all, or cuda for one")
    try:
        # Ray would try a mistyped address for many minutes.
        if (place := urlsplit(address if "://" in address else f"//{address}")).port:
            socket.create_connection((place.hostname, place.port), _CONNECT_S).close()
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise MachineError(f"cannot join the Ray cluster at {address}, from RAY_ADDRESS: {error}") from None
    try:
        on_gpus = device == "cuda" or (device == ALL and "GPU" in ray.cluster_resources())
        resource = "GPU" if on_gpus else "CPU"
        free = int(ray.available_resources().get(resource, 0))
        count = max(free, 1) if on_gpus and device == ALL else len(device.split(","))
        if count > free:
            raise MachineError(f"the Ray cluster at {address} has {free} free {resource}s, and the sweep needs {count}")
        yield "cuda" if on_gpus else "cpu", count
    finally:
        ray.shutdown()


def _visible(index: int) -> str:
    """CUDA's name for what this process calls `cuda:index`."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return str(index)
    if index >= len(names := visible.replace(",", " ").split()):
        raise MachineError(f"there is no cuda:{index}: CUDA_VISIBLE_DEVICES names {len(names)} GPUs")
    return names[index]
