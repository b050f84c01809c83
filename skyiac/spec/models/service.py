"""The `service` and `pool` blocks."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from skyiac.spec.models.base import Count, Model, Positive, one_of, read_with, short_for
from skyiac.spec.models.units import Ports

_BALANCING = ("least_load", "round_robin", "instance_aware_least_load")


class ReadinessProbe(Model):
    path: str = "/"
    initial_delay_seconds: Annotated[float, Field(ge=0)] = 1200
    """How long the server may take to become ready."""
    timeout_seconds: Positive = 15
    endpoint_probe_interval_seconds: Positive = 10
    consecutive_failure_threshold_timeout: Annotated[float, Field(ge=0)] = 180
    """How long a server that was ready may fail its probe, before it is restarted."""
    post_data: Any = None
    headers: dict[str, str] = {}


def _by_accelerator(value: object) -> object:
    return value if isinstance(value, dict) else {"*": value}


class ReplicaPolicy(Model):
    min_replicas: Count
    max_replicas: Count | None = None
    target_qps_per_replica: Annotated[dict[str, float], read_with(_by_accelerator, float | dict[str, float])] = {}
    upscale_delay_seconds: float = 300
    downscale_delay_seconds: float = 1200
    num_overprovision: Count | None = None
    base_ondemand_fallback_replicas: Count | None = None
    dynamic_ondemand_fallback: bool = False
    spot_placer: str | None = None

    @model_validator(mode="after")
    def _range_can_be_used(self) -> Self:
        if self.max_replicas is not None and self.max_replicas < self.min_replicas:
            raise ValueError("'max_replicas' is below 'min_replicas'. Swap them.")
        if self.max_replicas not in (None, self.min_replicas) and not self.target_qps_per_replica:
            raise ValueError("a range of replicas needs 'target_qps_per_replica'. Add it, or make them equal.")
        return self


class LoadBalancer(Model):
    stream_timeout_seconds: float = 120


class Tls(Model):
    keyfile: str
    certfile: str


class Service(Model):
    readiness_probe: Annotated[ReadinessProbe, short_for(ReadinessProbe, "path", str)] | None = None
    replicas: Count | None = None
    replica_policy: ReplicaPolicy | None = None
    ports: Ports | None = None
    """The port to probe, if the task opens several."""
    load_balancing_policy: Annotated[str, one_of(*_BALANCING)] = "least_load"
    load_balancer: LoadBalancer | None = None
    tls: Tls | None = None

    def port_among(self, opened: tuple[str, ...]) -> int | None:
        """Returns the port to probe, or None unless `service.ports`, or else `opened`, is exactly one port."""
        ports = self.ports or opened
        return int(ports[0]) if len(ports) == 1 and ports[0].isdigit() else None

    @model_validator(mode="after")
    def _one_replica_count(self) -> Self:
        if self.replicas is not None and self.replica_policy:
            raise ValueError("has both 'replicas' and 'replica_policy'. Keep one.")
        return self


class Pool(Model):
    workers: Count | None = None
    min_workers: Count | None = None
    max_workers: Count | None = None
    queue_length_threshold: Count = 1
    upscale_delay_seconds: float = 300
    downscale_delay_seconds: float = 1200
