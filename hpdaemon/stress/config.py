"""Which rounds run, and how often."""

import copy
import math
from dataclasses import dataclass, field, fields
from typing import Any

CHECKS_OF_TYPE = {"aic": ("aic",), "hccs": ("hccs",), "all": ("aic", "hccs")}


@dataclass
class OpStressDetectConfig:
    """Checks of the device (`aic`) and of the links between ranks (`hccs`)."""

    #: Run a round after every N optimizer steps; 0 is off.
    detection_interval: int = 0
    #: How often a round repeats each check.
    num_detections: int = 1
    #: `aic`, `hccs`, or `all` for both in that order.
    detect_type: str = "aic"
    #: Stop training on corruption. It covers model-level rounds too.
    exit_training_on_sdc: bool = False
    #: The time that one `aic` detection takes.
    time_budget_s: float = 0.2
    #: The most memory that `aic` takes on its device.
    memory_budget_bytes: int = 2**30

    def __post_init__(self) -> None:
        path = "stress_detect.op_stress_detect"
        _integer(f"{path}.detection_interval", self.detection_interval, least=0)
        _integer(f"{path}.num_detections", self.num_detections, least=1)
        if not isinstance(self.detect_type, str) or self.detect_type not in CHECKS_OF_TYPE:
            raise ValueError(f"{path}.detect_type must be 'aic', 'hccs' or 'all', not {self.detect_type!r}")
        _instance(f"{path}.exit_training_on_sdc", self.exit_training_on_sdc, bool)
        _seconds(f"{path}.time_budget_s", self.time_budget_s)
        _integer(f"{path}.memory_budget_bytes", self.memory_budget_bytes, least=1)


@dataclass
class ModelStressDetectConfig:
    """Checks on the model that is being trained."""

    #: Run a round after every N optimizer steps; 0 is off.
    detection_interval: int = 0

    def __post_init__(self) -> None:
        _integer("stress_detect.model_stress_detect.detection_interval", self.detection_interval, least=0)


@dataclass
class StressDetectConfig:
    op_stress_detect: OpStressDetectConfig = field(default_factory=OpStressDetectConfig)
    model_stress_detect: ModelStressDetectConfig = field(default_factory=ModelStressDetectConfig)
    #: How long a rank waits for the others to reach a round before it skips what needs them.
    patience_s: float = 5.0

    def __post_init__(self) -> None:
        _instance("stress_detect.op_stress_detect", self.op_stress_detect, OpStressDetectConfig)
        _instance("stress_detect.model_stress_detect", self.model_stress_detect, ModelStressDetectConfig)
        _seconds("stress_detect.patience_s", self.patience_s)
        self.op_stress_detect.__post_init__()
        self.model_stress_detect.__post_init__()

    def checked_copy(self) -> "StressDetectConfig":
        """Fields may have been assigned since they were checked, and may be again."""
        self.__post_init__()
        return copy.deepcopy(self)


def from_options(options: dict[str, Any]) -> StressDetectConfig:
    """The config in what `Settings.stress_options` gave."""
    return StressDetectConfig(
        OpStressDetectConfig(**_known(OpStressDetectConfig, options["op"])),
        ModelStressDetectConfig(**_known(ModelStressDetectConfig, options["model"])),
        options["patience_s"],
    )


def _known(config: type, options: dict[str, Any]) -> dict[str, Any]:
    """After an upgrade, the daemon may be of a later release than its ranks."""
    return {each.name: options[each.name] for each in fields(config) if each.name in options}


def _integer(path: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{path} must be an integer of at least {least}, not {value!r}")


def _seconds(path: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{path} must be a number of seconds above 0, not {value!r}")


def _instance(path: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{path} must be of type {kind.__name__}, not {value!r}")
