from npu_emu_plugins.tiling.footprint import (
    GroupedBenchmarkArgFootprint,
    GroupedBenchmarkFootprint,
    estimate_grouped_benchmark_footprint,
    evaluate_grouped_benchmark_expr,
    required_storage_numel,
)
from npu_emu_plugins.tiling.groups import (
    GroupedKernelMeta,
    GroupFeatureSpec,
    UnsupportedGroupedPlan,
    build_group_representatives,
    is_open_bucket_group,
)

__all__ = [
    "GroupFeatureSpec",
    "GroupedBenchmarkArgFootprint",
    "GroupedBenchmarkFootprint",
    "GroupedKernelMeta",
    "UnsupportedGroupedPlan",
    "build_group_representatives",
    "estimate_grouped_benchmark_footprint",
    "evaluate_grouped_benchmark_expr",
    "is_open_bucket_group",
    "required_storage_numel",
]
