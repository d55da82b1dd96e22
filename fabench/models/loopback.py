"""Keeps an engine of one process off the network."""

from typing import Any

import torch.distributed

LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def keep_store_in_memory() -> None:
    """vLLM starts its process group over `tcp://`, whose store listens on every interface, whatever address it names.

    A group of one process needs no socket for that. This lasts for the life of the process.
    """
    start = torch.distributed.init_process_group

    def start_alone(*arguments: Any, **keywords: Any) -> None:
        if keywords.get("world_size") != 1:
            raise RuntimeError("the engine is to run in one process, and its arguments ask for several")
        keywords |= {"init_method": None, "store": torch.distributed.HashStore()}
        start(*arguments, **keywords)

    torch.distributed.init_process_group = start_alone
