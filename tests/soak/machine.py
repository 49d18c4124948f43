"""A trial's network and disks. They exist only in its own namespaces, and end with its processes."""

import contextlib
import ctypes
import errno
import os
import shlex
import struct
import subprocess
import threading
from pathlib import Path

#: Runs a command in new namespaces. The shell is process 1, and reaps orphans.
UNSHARE = shlex.split("""unshare --net --mount --pid --mount-proc --kill-child sh -c '"$@"; exit' -""")
HUB = "192.0.2.100"  # where etcd, the broker and the aggregator run
LEAD_PORT = 29500

_FUSE_INIT = 26


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def address(node):
    return f"192.0.2.{int(node[1:]) + 1}"


def inside(node):
    return ["nsenter", f"--net=/run/netns/{node}"]


def build(folder, nodes):
    """A network namespace for each node, all on one bridge, and small disks."""
    assert os.getppid() == 1, "a trial must run under UNSHARE"
    hosts = (f"{address(node)} {node}\n::ffff:{address(node)} {node}-v6\n" for node in nodes)
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(hosts))
    shell(f"""
        mount --bind {folder}/hosts /etc/hosts
        mount -t tmpfs tmpfs /run
        ip link set lo up; ip link add hub type bridge; ip link set hub up; ip address add {HUB}/24 dev hub
    """)
    for node in nodes:
        shell(f"""
            ip netns add {node}
            ip link add to-{node} type veth peer name eth0 netns {node}
            ip link set to-{node} master hub up
            ip -n {node} link set lo up; ip -n {node} link set eth0 up
            ip -n {node} address add {address(node)}/24 dev eth0
        """)
    for disk in ("/dev/shm", *(folder / "disks" / name for name in ("snapshots", *nodes))):
        shell(f"mkdir -p {disk}; mount -t tmpfs -o size=32m tmpfs {disk}")
    # The job uses `shared`, which may hang. The driver looks at `disks/snapshots`, which does not.
    shell(f"cd {folder}; mkdir shared; mount --bind disks/snapshots shared")


@contextlib.contextmanager
def cut(node, port=None):
    """Drop the node's packets, or only those of one port."""
    table = f"cut{os.urandom(4).hex()}"
    rules = f"tcp sport {port} drop; tcp dport {port} drop;" if port else "iif eth0 drop; oif eth0 drop;"
    chains = (f"chain {h} {{ type filter hook {h} priority 0; {rules} }}" for h in ("input", "output"))
    nft = [*inside(node), "nft"]
    script = f"table ip {table} {{\n" + "\n".join(chains) + "\n}\n"
    subprocess.run([*nft, "-f", "-"], input=script, text=True, check=True)
    try:
        yield
    finally:
        subprocess.run([*nft, "delete", "table", "ip", table], check=True)


@contextlib.contextmanager
def full(disk):
    """Take all the room, and soon after whatever comes free."""
    filler, over = Path(disk, f"filler-{os.urandom(4).hex()}"), threading.Event()

    def fill():
        with contextlib.suppress(OSError), filler.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

    def keep_full():
        while not over.wait(0.05):
            fill()

    fill()
    (thread := threading.Thread(target=keep_full, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        filler.unlink(missing_ok=True)


@contextlib.contextmanager
def hung(folder):
    """As a hard NFS mount whose server is away: calls block, and then go on. It is FUSE with no server."""
    libc, fuse = ctypes.CDLL(None, use_errno=True), os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={fuse},rootmode=40000,user_id=0,group_id=0".encode()
    if libc.mount(b"hung", bytes(folder), b"fuse", 0, options):
        raise OSError(ctypes.get_errno(), f"cannot mount FUSE on {folder}")
    try:
        yield
    finally:
        libc.umount2(bytes(folder), 2)  # MNT_DETACH
        threading.Thread(target=_answer_stale, args=[fuse], daemon=True).start()


def _answer_stale(fuse):
    """On ESTALE the kernel looks the path up again, and finds the real folder."""
    with open(fuse, "r+b", buffering=0) as device, contextlib.suppress(OSError):  # once nobody waits
        while True:
            _, opcode, unique = struct.unpack_from("IIQ", device.read(2**18))
            error, body = (0, struct.pack("II56x", 7, 31)) if opcode == _FUSE_INIT else (-errno.ESTALE, b"")
            with contextlib.suppress(FileNotFoundError):  # the caller has been killed
                device.write(struct.pack("IiQ", 16 + len(body), error, unique) + body)
