"""A job, as its flags and settings describe it."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..cluster.rendezvous import Rendezvous
from ..launch.spec import LaunchSpec
from ..policy.membership import MembershipRules
from ..policy.restart import RestartRules

if TYPE_CHECKING:
    from ..planner import NormalizedConfig


@dataclass(frozen=True)
class JobSpec:
    name: str
    launch: LaunchSpec
    rendezvous: Rendezvous
    restart: RestartRules
    membership: MembershipRules
    plan: NormalizedConfig | None = None

    @property
    def terms(self) -> dict[str, str]:
        """What every node of the job must have been given alike."""
        rendezvous, plan = self.rendezvous, "unset"
        if self.plan is not None:
            digest = zlib.crc32(json.dumps(self.plan.to_dict(), sort_keys=True, default=str).encode())
            plan = f"a file with checksum {digest:08x}, for {self.launch.ranks} ranks a node"
        return {
            "--rdzv-backend": rendezvous.backend,
            "--rdzv-id": rendezvous.id,
            "--nnodes": f"{rendezvous.min_nodes}:{rendezvous.max_nodes}",
            "--max-restarts": str(self.restart.max_restarts),
            "HPD_JOB (or the script's name)": self.name,
            "HPD_PLAN": plan,
        }
