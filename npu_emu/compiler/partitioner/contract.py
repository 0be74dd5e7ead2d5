"""ExecuTorch's partitioner types where it is installed, and stand-ins with the same fields where it is not."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

from torch.export import ExportedProgram

__all__ = ["BACKEND", "DelegationSpec", "PartitionResult", "Partitioner"]

BACKEND = "NpuBackend"

if find_spec("executorch"):
    from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
    from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult

    class NpuBackend(BackendDetails):
        """`to_backend` finds this by name. No ExecuTorch runtime has such a backend, so the blob is only a listing."""

        @staticmethod
        def preprocess(edge_program: ExportedProgram, compile_specs: list[Any]) -> PreprocessResult:
            return PreprocessResult(processed_bytes=str(edge_program.graph).encode())

else:

    class DelegationSpec(NamedTuple):  # type: ignore[no-redef]
        backend_id: str
        compile_specs: list[Any]

    @dataclass
    class PartitionResult:  # type: ignore[no-redef]
        tagged_exported_program: ExportedProgram
        partition_tags: dict[str, DelegationSpec]

    class Partitioner:  # type: ignore[no-redef]
        partition: Callable[[ExportedProgram], PartitionResult]

        def __call__(self, exported_program: ExportedProgram) -> PartitionResult:
            return self.partition(exported_program)

        def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], None]:
            return [], None
