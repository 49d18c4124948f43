"""The CPUs that torchrun's `--numa-binding` gives each rank, from the devices' PCI addresses and sysfs."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ..errors import CommandError

MODES = ("node", "socket", "exclusive", "core-complex")
_PINNING = ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

Cpus = frozenset[int]


class CannotBind(Exception):
    """Its text ends the sentence "--numa-binding cannot bind the ranks because ..."."""


def choose_cpus(
    mode: str, addresses: Sequence[str], ranks: int, allowed: Cpus, sysfs: Path = Path("/sys")
) -> tuple[Cpus, ...]:
    """By local rank. `addresses` are those of all visible devices, also of those that get no rank."""
    if len(addresses) < ranks:
        raise CannotBind(f"each of {ranks} ranks needs a GPU, and torch sees {len(addresses) or 'none'}")
    topology = _Topology(sysfs, allowed)
    try:
        nodes = [topology.node_of(address) for address in addresses]
        return tuple(_choose(mode, topology, nodes, device) for device in range(ranks))
    except OSError as error:
        raise CannotBind(f"{error.filename} cannot be read: {error.strerror}") from None


def _choose(mode: str, topology: "_Topology", nodes: list[int], device: int) -> Cpus:
    node = nodes[device]
    if not (cpus := topology.cpus_of(node)):
        raise CannotBind(f"GPU {device} is on NUMA node {node}, none of whose CPUs this process may use")
    if mode == "node":
        return cpus
    if mode == "socket":
        return topology.socket_around(cpus)
    place, sharing = nodes[:device].count(node), nodes.count(node)
    if mode == "core-complex":
        complexes = sorted(_grouped(cpus, topology.last_cache_of), key=len, reverse=True)
        return complexes[place % len(complexes)]
    cores = _grouped(cpus, topology.core_of)
    each, extra = divmod(len(cores), sharing)
    if not each:
        raise CannotBind(f"NUMA node {node} has {sharing} GPUs, and only {len(cores)} cores to divide")
    first = place * each + min(place, extra)
    return frozenset().union(*cores[first : first + each + (place < extra)])


def _grouped(cpus: Cpus, group_of: Callable[[int], Cpus]) -> list[Cpus]:
    """In the order of each group's lowest CPU, whether or not that one is allowed."""
    groups = defaultdict(set)
    for cpu in cpus:
        groups[min(group_of(cpu))].add(cpu)
    return [frozenset(groups[lowest]) for lowest in sorted(groups)]


class _Topology:
    def __init__(self, sysfs: Path, allowed: Cpus) -> None:
        self._devices = sysfs / "bus/pci/devices"
        self._nodes = sysfs / "devices/system/node"
        self._cpus = sysfs / "devices/system/cpu"
        self._allowed = allowed

    def node_of(self, address: str) -> int:
        return max(int((self._devices / address / "numa_node").read_text()), 0)  # -1 if there is only one

    def cpus_of(self, node: int) -> Cpus:
        return _read_list(self._nodes / f"node{node}/cpulist") & self._allowed

    def socket_around(self, cpus: Cpus) -> Cpus:
        """Unlike torch, this passes over nodes that are offline or have no allowed CPU."""
        nodes = filter(None, map(self.cpus_of, _read_list(self._nodes / "online")))
        return cpus.union(*(node for node in nodes if self._socket_of(node) == self._socket_of(cpus)))

    def core_of(self, cpu: int) -> Cpus:
        return _read_list(self._cpus / f"cpu{cpu}/topology/thread_siblings_list")

    def last_cache_of(self, cpu: int) -> Cpus:
        caches = [
            cache
            for cache in (self._cpus / f"cpu{cpu}/cache").glob("index[0-9]*")
            if (cache / "type").read_text().strip() in ("Unified", "Data")
        ]
        if not caches:
            raise CannotBind(f"the kernel lists no cache for CPU {cpu}")
        last = max(caches, key=lambda cache: int((cache / "level").read_text()))
        return _read_list(last / "shared_cpu_list")

    def _socket_of(self, cpus: Cpus) -> int:
        return int((self._cpus / f"cpu{min(cpus)}/topology/physical_package_id").read_text())


def _read_list(path: Path) -> Cpus:
    """Such as `0-3,8`."""
    spans = (span.split("-") for span in path.read_text().replace(",", " ").split())
    return frozenset(number for span in spans for number in range(int(span[0]), int(span[-1]) + 1))


@contextlib.contextmanager
def server_binding(cpus: Sequence[Cpus]) -> Iterator[None]:
    """A process started in here gets the smallest of the ranks' sets of CPUs, if they have any.

    OpenMP, MKL, OpenBLAS and Inductor count their CPUs as they load, and a fork keeps that count.
    """
    if not cpus:
        yield
        return
    before, smallest = os.sched_getaffinity(0), min(cpus, key=len)
    try:
        os.sched_setaffinity(0, smallest)
    except OSError:
        raise CommandError("The CPUs that --numa-binding chose are no longer allowed. Start again.") from None
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def why_cold(cpus: Sequence[Cpus], environment: Mapping[str, str]) -> str | None:
    """Why one import of torch cannot serve ranks on these CPUs: it ends "Ranks start cold because ..."."""
    for name in _PINNING if cpus else ():
        if environment.get(name, "").lower() not in ("", "false", "disabled"):
            return f"{name} has OpenMP choose its CPUs as it loads, before --numa-binding could bind a fork"
    if len(sizes := set(map(len, cpus))) > 1:
        cores = max(min(sizes) // 2, 1)  # with two threads each. MKL starts no more threads than it has cores
        for name in _THREAD_COUNTS:
            if (count := environment.get(name, "1")).isdecimal() and int(count) > cores:
                return f"{name}={count} may be cut to a rank's cores, which --numa-binding divides unevenly"
    return None
