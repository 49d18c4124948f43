"""What the lead asks its daemon to do, in the order given."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from ..protocol.cluster import Order


@dataclass(frozen=True)
class Save:
    """Give `Lead.state()` to the keeper before doing anything that follows."""


@dataclass(frozen=True)
class Tell:
    node: str
    order: Order


@dataclass(frozen=True)
class Announce:
    event: str
    fields: dict[str, Any]
    _: KW_ONLY
    repeated: bool = False  # the previous daemon may have emitted it just before it ended


@dataclass(frozen=True)
class WriteRoster:
    """Write these members to etcd, then call `Lead.recorded`."""

    members: tuple[str, ...]


Action = Save | Tell | Announce | WriteRoster
