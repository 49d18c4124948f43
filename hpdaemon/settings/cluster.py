"""Settings of jobs on several nodes."""

import re
from typing import Annotated

from pydantic import BaseModel, Field, PlainSerializer, PlainValidator, SecretStr, model_validator

from .fields import Duration
from .telemetry import SecretFile, secret_from


def _parse_ports(value: object) -> range:
    match = re.fullmatch(r"(\d{1,5})(?:\s*[-:]\s*(\d{1,5}))?", str(value))
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]) < 65536:
        raise ValueError("is not a range of ports; write FIRST-LAST, such as 29600-29699")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


Ports = Annotated[
    range, PlainValidator(_parse_ports), PlainSerializer(lambda ports: f"{ports[0]}-{ports[-1]}")
]


class ClusterSettings(BaseModel):
    cluster_secret: SecretStr | None = Field(None, description="Authenticates daemons to each other")
    cluster_secret_file: SecretFile | None = Field(None, description="A file that holds that secret")
    node_timeout: Duration = Field(15.0, ge=0.5, description="Silence after which a node counts as lost")
    node_unit: int = Field(1, ge=1, description="An elastic job runs on a multiple of this many nodes")
    store_ports: Ports | None = Field(None, description="The ports that the store may use")
    quarantine_after: int = Field(0, ge=0, description="Incidents that quarantine a node; 0 is never")
    etcd_username: str | None = Field(None, description="The user for etcd")
    etcd_password: SecretStr | None = Field(None, description="That user's password")
    etcd_password_file: SecretFile | None = Field(None, description="A file that holds that password")

    @model_validator(mode="after")
    def _cluster_agrees(self) -> "ClusterSettings":
        if self.cluster_secret and self.cluster_secret_file:
            raise ValueError("Set HPD_CLUSTER_SECRET or HPD_CLUSTER_SECRET_FILE, not both")
        if self.etcd_password and self.etcd_password_file:
            raise ValueError("Set HPD_ETCD_PASSWORD or HPD_ETCD_PASSWORD_FILE, not both")
        if bool(self.etcd_username) != bool(self.etcd_password or self.etcd_password_file):
            raise ValueError("HPD_ETCD_USERNAME and HPD_ETCD_PASSWORD go together")
        return self

    def link_secret(self) -> str | None:
        return secret_from(self.cluster_secret, self.cluster_secret_file)

    def etcd_secret(self) -> str | None:
        return secret_from(self.etcd_password, self.etcd_password_file)
