"""How ranks find each other, and how they tell a slow rank from one that hangs."""

import ipaddress
import json
import os
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from megatrain.errors import InputError

_INTERFACE = "GLOO_SOCKET_IFNAME"
_LEAST_CORES = 0.02  # a rank that uses less, and moves fewer bytes than below between two looks, is standing still
_LEAST_BYTES = 1024


def open_store(rank: int, count: int, store_file: str | None, timeout: timedelta) -> dist.Store:
    """The store where ranks meet: in a file, which opens no port, or else where the launcher's variables say."""
    if store_file:
        store: dist.Store = dist.FileStore(store_file, count)
    else:
        store, _, _ = next(dist.rendezvous("env://", rank, count, timeout=timeout))
    store.set_timeout(timeout)
    # torchrun's store may outlive the ranks that it restarts.
    return dist.PrefixStore(f"megatrain-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def exchange(store: dist.Store, name: str, rank: int, count: int, value: str | None) -> list[str | None]:
    """Every rank's value, before there is a process group."""
    store.set(f"{name}/{rank}", json.dumps(value))
    return [json.loads(store.get(f"{name}/{other}")) for other in range(count)]


def choose_interface(store: dist.Store, rank: int, count: int) -> None:
    """gloo listens at the address of the machine's name. That is often loopback, which no other machine can reach."""
    own = _address_towards(os.environ.get("MASTER_ADDR", "localhost"))
    reachable = list(filter(None, exchange(store, "address", rank, count, own)))
    if not reachable or os.environ.get(_INTERFACE) or _name_is_reachable():
        return  # with no address but loopback, the ranks are all on this machine
    own = own or _address_towards(reachable[0])
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == own for each in addresses):
            os.environ[_INTERFACE] = name
            return
    raise InputError(f"No network interface is known to lead to the other machines. Name one in {_INTERFACE}.")


def _address_towards(host: str) -> str | None:
    """This machine's address on the way to `host`, unless it is loopback. A datagram socket sends nothing here."""
    with suppress(OSError):
        family, kind, _, _, place = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(place)
            address: str = probe.getsockname()[0]
        return None if ipaddress.ip_address(address).is_loopback else address
    return None


def _name_is_reachable() -> bool:
    with suppress(OSError):
        address = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0]
        return not ipaddress.ip_address(address).is_loopback
    return False


class Patience:
    """Waits for the other ranks until none of them has computed, read or written anything for `timeout_seconds`.

    Each rank has a thread that adds to a counter in the store for as long as the rank works.
    """

    def __init__(self, store: dist.Store, timeout_seconds: float) -> None:
        self._store, self._timeout_seconds = store, timeout_seconds
        self._look_seconds = min(10, timeout_seconds / 4)
        self._is_waiting = False
        threading.Thread(target=self._announce_progress, daemon=True).start()

    def wait(self, work: Any) -> None:
        """`work` is a collective of gloo's, which goes on when a wait for it gives up."""
        seen, since = None, time.monotonic()
        self._is_waiting = True
        try:
            while not self._completes(work):
                if (progress := self._store.add("progress", 0)) != seen:
                    seen, since = progress, time.monotonic()
                if time.monotonic() - since > self._timeout_seconds:
                    raise RuntimeError(f"Timed out: no rank has made progress for {self._timeout_seconds:g} seconds.")
        finally:
            self._is_waiting = False

    def _completes(self, work: Any) -> bool:
        try:
            work.wait(timedelta(seconds=self._look_seconds))
        except RuntimeError:
            if not work.is_completed():
                return False
            work.wait()  # raises the collective's own error, if it has one
        return True

    def _announce_progress(self) -> None:
        with suppress(RuntimeError):  # the store has closed
            before = _work_done()
            while True:
                time.sleep(self._look_seconds)
                now = _work_done()
                seconds, moved_bytes = (abs(new - old) for new, old in zip(now, before, strict=True))
                if not self._is_waiting and (seconds > _LEAST_CORES * self._look_seconds or moved_bytes > _LEAST_BYTES):
                    self._store.add("progress", 1)
                before = now


def _work_done() -> tuple[float, float]:
    """The CPU seconds and the bytes moved by this process and those that it started, less the calling thread's time."""
    own, moved_bytes = psutil.Process(), 0
    started = own.children(recursive=True)
    seconds = time.process_time() - time.thread_time()
    for process in (own, *started):
        with suppress(psutil.Error, AttributeError, ValueError, RuntimeError):  # not every system counts bytes
            seconds += 0 if process is own else sum(process.cpu_times()[:2])
            counters = process.io_counters()
            moved_bytes += counters.write_chars + counters.read_bytes
    return seconds, moved_bytes
