"""The options of a session and of a run. Those that only tune ONNX Runtime are kept, and have no effect."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from graphkiln.ort import errors
from graphkiln.ort.values import OrtValue

CPU = "CPUExecutionProvider"
# Settings that would change results or write files, and that graphkiln cannot honour, with the values that do so.
_REFUSED = {
    "ep.context_enable": "1",
    "optimization.enable_gelu_approximation": "1",
    "session.disable_cpu_ep_fallback": "1",
    "session.load_model_format": "ORT",
    "session.save_model_format": "ORT",
    "session.set_denormal_as_zero": "1",
}


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def refusal(what: str) -> errors.NotImplemented:
    return errors.NotImplemented(f"{what} is not supported by graphkiln.ort")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"there is no configuration with the key {key!r}")
    return entries[key]


@dataclass(slots=True, eq=False, repr=False)
class SessionOptions:
    intra_op_num_threads: int = 0
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict)
    _sizes_by_name: dict[str, int] = field(default_factory=dict)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    _initializers: dict[str, OrtValue] = field(default_factory=dict)
    _has_providers: bool = False
    _cancelled: bool = False

    def add_session_config_entry(self, key: str, value: str) -> None:
        if _REFUSED.get(key) == value:
            raise refusal(f"the setting {key}={value}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation.lower()] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self._initializers[name] = value

    def add_external_initializers(self, names: list[str], values: list[OrtValue]) -> None:
        self._initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(self, *files: Any) -> None:
        raise refusal("external data in memory")

    def register_custom_ops_library(self, path: str) -> None:
        raise refusal(f"a library of operators, such as {path!r}, (see gk.register_op)")

    def add_provider(self, name: str, options: dict[str, str]) -> None:
        if name not in (CPU, "CPU"):
            raise refusal(f"the provider {name}")
        self._has_providers = True

    def has_providers(self) -> bool:
        return self._has_providers

    def set_provider_selection_policy(self, policy: object) -> None:
        """Whatever it prefers, there is only the CPU."""

    def set_load_cancellation_flag(self, value: bool) -> None:
        self._cancelled = value


@dataclass(slots=True, eq=False, repr=False)
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _terminate: bool = False
    _entries: dict[str, str] = field(default_factory=dict)
    _running: set[Any] = field(default_factory=set)

    @property
    def terminate(self) -> bool:
        """Setting it, from any thread, stops the runs that have these options at their next kernel."""
        return self._terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._terminate = bool(value)
        for run in self._running.copy() if value else ():
            run.cancel()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> None:
        raise refusal("a LoRA adapter")
