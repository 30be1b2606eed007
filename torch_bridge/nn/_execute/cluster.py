"""Starts `jax.distributed` from a torch process group, and ends it when the first rank exits."""

import contextlib
import ipaddress
import json
import os
import socket
import threading
from typing import Any

import jax
import torch.distributed as dist

#: How often a rank asks whether another has left, and how long it then waits for one that died.
_POLL_SECONDS, _SHUTDOWN_SECONDS = 0.5, 60

#: The address of the service that this process has joined, if it was started here.
_coordinator = ""


class Cluster:
    """Connects the ranks of a group. All of them must make one at the same point.

    Args:
        gpu: This rank's GPU, which is the only one that JAX gets.
    """

    def __init__(self, group: dist.ProcessGroup, gpu: int | None) -> None:
        self._rank, self._size, store = group.rank(), group.size(), group.get_group_store()
        # When `torchrun` restarts the ranks, its store still has the keys of the last attempt.
        attempt = store.add(f"torch_bridge/attempts/{self._rank}", 1)
        self.store: Any = dist.PrefixStore(f"torch_bridge/{attempt}", store)
        #: The address at which the other ranks reach this one. On one host it is loopback.
        self.address = self._own_address()
        if all(self._gather("fresh", _can_start())):
            self._start(gpu)
        local = jax.local_devices()
        self.device = next((x for x in local if x.local_hardware_id == gpu), local[0])
        has_collectives = self.device.platform != "cpu" or _cpu_collectives()
        service = has_collectives and (_coordinator or jax.distributed.is_initialized())
        services, ids = zip(*self._gather("devices", (service, self.device.id)), strict=True)
        by_id = {device.id: device for device in jax.devices()}
        is_joint = service and len(set(services)) == 1 and len(set(ids)) == len(ids)
        #: Each rank's device. None if JAX cannot reach them, as when it had started already.
        self.devices = [by_id[i] for i in ids] if is_joint else None

    def _gather(self, name: str, value: object) -> list[Any]:
        self.store.set(f"{name}/{self._rank}", json.dumps(value))
        keys = [f"{name}/{rank}" for rank in range(self._size)]
        return list(map(json.loads, self.store.multi_get(keys)))

    def _own_address(self) -> str:
        store = self.store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        master = getattr(store, "host", None) or socket.gethostname()
        own = _address_towards(master) or "127.0.0.1"
        hosts = {tuple(host) for host in self._gather("hosts", (socket.gethostname(), own))}
        if len(hosts) == 1:
            return "127.0.0.1"
        # The master may know itself by a loopback address.
        if not (public := sorted(address for _, address in hosts if not _is_loopback(address))):
            return own
        return _address_towards(public[0]) if _is_loopback(own) else own

    def _start(self, gpu: int | None) -> None:
        global _coordinator
        family = socket.AF_INET6 if ":" in self.address else socket.AF_INET
        probe, listener = (socket.create_server((self.address, 0), family=family) for _ in range(2))
        with probe, listener:
            own = self.address, probe.getsockname()[1], listener.getsockname()[1]
            host, port, store_port = self._gather("coordinator", own)[0]
            # Torch's own store may end with the process group, so `_leave_together` gets another.
            descriptor = listener.detach() if self._rank == 0 else None
        store = dist.TCPStore(host, store_port, None, self._rank == 0, master_listen_fd=descriptor)
        _coordinator = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        # JAX's Gloo listens at the host name's address, and cannot be given another.
        is_narrow = _address_towards(socket.gethostname()) == self.address
        if gpu is not None or not all(self._gather("narrow", is_narrow)):
            jax.config.update("jax_cpu_collectives_implementation", None)
        if os.environ.keys() & {"grpc_proxy", "https_proxy", "http_proxy"}:  # which gRPC would use
            direct = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy", "")  # noqa: SIM112
            os.environ["no_grpc_proxy"] = f"{direct},{host}"  # noqa: SIM112
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        jax.distributed.initialize(
            _coordinator,
            self._size,
            self._rank,
            local_device_ids=gpu,
            cluster_detection_method="deactivate",
            coordinator_bind_address=_coordinator,
            shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
        )
        threading.Thread(target=_leave_together, args=[store], daemon=False).start()


def _leave_together(store: dist.Store) -> None:
    """Disconnects all ranks from JAX's service as soon as one ends, for whatever reason.

    Otherwise that one would wait at its exit for the others, while they wait for it in a sum.
    Now it exits, so those fail as they do in torch, and a rank with work of its own goes on.
    """
    main = threading.main_thread()
    with contextlib.suppress(RuntimeError):  # the store's process may have died
        while main.is_alive() and not store.check(["left"]):
            main.join(_POLL_SECONDS)
        store.set("left", "")
    jax.distributed.shutdown()


def _can_start() -> bool:
    """JAX tells whether it has started only by which of two errors a call with no process gets."""
    try:
        jax.distributed.initialize("127.0.0.1:0", 0, 0, cluster_detection_method="deactivate")
    except ValueError:
        return not jax.distributed.is_initialized()
    except RuntimeError:
        pass
    return False


def _cpu_collectives() -> bool:
    return jax.config.jax_cpu_collectives_implementation is not None  # type: ignore[attr-defined]


def _address_towards(host: str) -> str:
    """This host's address on the way to `host`, if any. Connecting a UDP socket sends nothing."""
    with contextlib.suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    return ""


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
