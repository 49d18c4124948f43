"""Device faults: NVIDIA's Xids and recovery actions, and which of them are fatal."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class DeviceFault:
    #: NVML's index, which CUDA_VISIBLE_DEVICES does not change. -1 if the driver named no device.
    device: int
    uuid: str
    #: The processes on the device, now or at the last reading, as the host's PID namespace numbers them.
    pids: list[int]
    #: Whether the device needs a reset or a repair before it can be trusted again.
    fatal: bool
    summary: str
    evidence: dict[str, Any]
    #: The processes on the other devices at the last reading.
    pids_elsewhere: list[int] = field(default_factory=list)
    #: Whether a running job may go on although the fault is fatal. No further job may start.
    can_wait: bool = False
    #: Whether it was there before the first reading. Then it ends only a job that is seen on the device.
    old: bool = False


class Xid(NamedTuple):
    meaning: str
    advice: str
    fatal: bool


class Recovery(NamedTuple):
    advice: str
    fatal: bool
    can_wait: bool = False

    @property
    def ends_job(self) -> bool:
        return self.fatal and not self.can_wait


# The daemon closes NVML only in quarantine, and a GPU that any process has open cannot be reset.
QUARANTINE_FIRST = "run `hpdaemon ctl quarantine` first"
_RESET = "reset the GPU"
_RESTART = "restart the application if it failed"
_NOTHING = "no action is needed now"

# By the value of nvmlDeviceGpuRecoveryAction_t, after "GPU Recovery Action" in nvidia-smi's manual.
RECOVERIES = {
    0: Recovery("the driver asks for no recovery", False),
    1: Recovery("the driver asks for a reset of the GPU", True),
    2: Recovery("the driver asks for a reboot of the node", True),
    # Once the traffic has stopped, the driver names another action, which may be none.
    3: Recovery(
        "the driver asks to stop its peer-to-peer traffic. If it still does with no job running, "
        f"reset the GPU; {QUARANTINE_FIRST}",
        False,
    ),
    4: Recovery("the driver asks for a reset of the GPU once its work has ended", True, can_wait=True),
    5: Recovery("the driver asks to recover the IMEX domain", False),
    6: Recovery("the driver asks for a reset of the GPU's PCIe bus", True),
    7: Recovery("the driver asks for a reboot of the system", True),
}
UNKNOWN_RECOVERY = Recovery("the driver asks for a recovery that `nvidia-smi -q` names", False)

RECOVERY_CHANGED = 154
# Fatal whatever the recovery action is. The catalogue gives none for 46, 119 and 140, and for 143 only
# from R575. None is known for 155, and after 79 the GPU cannot be queried.
ALWAYS_FATAL = frozenset({46, 79, 119, 140, 143, 155})

# After NVIDIA's Xid catalogue. The advice holds where the driver gives no recovery action.
XIDS = {
    13: Xid("graphics engine exception", _RESTART, False),
    31: Xid("memory page fault", _RESTART, False),
    43: Xid("the GPU stopped an application that faulted", _NOTHING, False),
    45: Xid("clean-up, often after another fault", _NOTHING, False),
    46: Xid("the GPU stopped processing", _RESET, True),
    48: Xid("double-bit ECC error", "drain the node and reset the GPU", True),
    62: Xid("internal micro-controller halt", _RESET, True),
    63: Xid("a memory row was marked for remapping", _NOTHING, False),
    64: Xid("memory remapping failed", _RESET, True),
    74: Xid("NVLink error", "drain the node and check its links", True),
    79: Xid("the GPU has fallen off the bus", "reboot the node", True),
    92: Xid("high rate of single-bit ECC errors", _NOTHING, False),
    94: Xid("contained memory error", _RESTART, False),
    95: Xid("uncontained memory error", _RESET, True),
    # The catalogue asks for a reset, but NVIDIA's Kubernetes plugin counts it as an application's error.
    109: Xid(
        "context switch timeout", f"if other programs cause it too, {_RESET}; {QUARANTINE_FIRST}", False
    ),
    110: Xid("security fault", _RESET, True),
    119: Xid("GSP RPC timeout", _RESET, True),
    120: Xid("GSP error", _RESET, True),
    136: Xid("link training failed", _RESET, True),
    140: Xid("unrecovered ECC error", _RESET, True),
    143: Xid("GPU initialisation error", _RESET, True),
    # How bad these are depends on a sub-code, which NVML's event does not carry.
    **dict.fromkeys(range(144, 151), Xid("NVLink 5 error", "see its sub-code in the kernel's log", False)),
    RECOVERY_CHANGED: Xid("the recovery action has changed", "see `nvidia-smi -q`", False),
    155: Xid("software-defined NVLink error", _RESET, True),
    156: Xid("a resource was retired", _RESET, True),
    158: Xid("fatal timeout", _RESET, True),
}
UNKNOWN_XID = Xid("not known to hpdaemon", "look it up in NVIDIA's Xid catalogue", False)
