"""The schema of a chip profile. Each field of `Facts` is a key of the YAML file."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Struct

from npu_emu.errors import ProfileError
from npu_emu.soc import columns, document, releases, tables
from npu_emu.soc.releases import Releases, Version
from npu_emu.soc.tables import Evidence

if TYPE_CHECKING:
    from npu_emu.rules import Operator

FORMAT = 1
OPERATOR_LISTS = ("fallback_operators", "native_operators", "host_operators")
MOST_DEVICES = 32  # autograd is given this many queues, whichever chip comes first

_SHIPPED_OPERATORS = tables.SOCS / "tables" / "aten.tsv"
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("ib", 1024), ("b", 1000))
}


class Size(int):
    """A number of bytes, written as `4096`, `64GiB` or `60.96 GiB`."""

    @classmethod
    def parse(cls, value: object) -> Size:
        match = re.fullmatch(r"\s*([0-9]{1,19}(?:\.[0-9]+)?)\s*([a-z]*)\s*", str(value).lower().replace("_", ""))
        if not match or match[2] not in _UNITS:
            raise ValueError(f"Expected a size such as 4096 or '64 GiB', got {value!r}")
        size = cls(float(match[1]) * _UNITS[match[2]])
        if size >= 2**50:
            raise ValueError(f"Expected a size below 1024 TiB, got {value!r}")
        return size

    def __str__(self) -> str:
        for unit in ("GiB", "MiB", "KiB"):
            if self >= _UNITS[unit.lower()]:
                return f"{round(self / _UNITS[unit.lower()], 2):g} {unit}"
        return f"{int(self)} B"


class OperatorName(str):
    """Such as `aten::add.Tensor`. It may be written `add.Tensor`, or as torch prints it: `aten.add.Tensor`."""

    @classmethod
    def parse(cls, value: object) -> OperatorName:
        if not isinstance(value, str):
            raise ValueError(f"Expected an operator's name, got {value!r}")
        name = re.sub(r"^(?:torch\.ops\.)?(aten|npu)\.", r"\1::", value.strip()).removesuffix(".default")
        return cls(name if "::" in name else f"aten::{name}")


Count = Annotated[int, Meta(ge=1, le=2**31)]
Rate = Annotated[float, Meta(ge=1e-6, le=1e9)]
Delay = Annotated[float, Meta(ge=0, le=1e9)]


def _about(text: str) -> Any:
    return Meta(description=text)


class Facts(Struct, frozen=True, kw_only=True):
    """What a profile says about a chip."""

    # Identity
    device_name: Annotated[str, _about("What `torch.npu.get_device_name()` returns.")]
    soc_version: Annotated[Count, _about("What `torch_npu.npu.get_soc_version()` returns.")]
    cann_version: Annotated[
        Version, _about("The CANN release whose rules apply; by default the one paired with torch_npu.")
    ]

    # Plugins
    plugins: Annotated[
        tuple[str, ...], _about("The plugins that the chip needs, opt-in ones included. A later one ranks higher.")
    ] = ()
    disabled_plugins: Annotated[tuple[str, ...], _about("Plugins that are off on this chip, ours included.")] = ()

    # The machine
    driver_version: Annotated[str, _about("The version that `npu-smi` shows.")] = "25.5.0"
    npu_smi: Annotated[
        Literal["cards", "slots", "module"], _about("The form of `npu-smi`'s tables. A module has no HBM.")
    ] = "cards"
    devices_per_card: Annotated[Count, _about("The chips that `npu-smi` shows on one card.")] = 1
    link_name: Annotated[str, _about("What `npu-smi` calls the link between two devices.")] = "HCCS"

    # Size
    devices: Annotated[Count, _about("Devices in the machine, unless `NPU_EMU_DEVICES` is set.")]
    max_devices: Annotated[int, Meta(ge=1, le=MOST_DEVICES), _about("The most devices that a process can see.")]
    cube_cores: Annotated[Count, _about("Matrix cores.")]
    vector_cores: Annotated[Count, _about("Vector cores.")]
    memory: Annotated[Size, _about("Device memory as sold.")]
    system_memory: Annotated[Size, _about("The part of `memory` that programs cannot use.")]
    context_memory: Annotated[Size, _about("What a process holds on a device before its first tensor.")] = Size(0)
    hccl_buffer: Annotated[Size, _about("The default of `HCCL_BUFFSIZE`. A group holds two.")] = Size(0)
    hccl_peer_buffer: Annotated[Size, _about("The default of `P2P_HCCL_BUFFSIZE`. A pair holds two.")] = Size(0)
    l2_cache: Annotated[Size, _about("The shared cache.")]
    unified_buffer: Annotated[Size, _about("A vector core's working memory (UB).")]

    # Operators
    operator_table: Annotated[Path, _about("The table of aten operators that have an NPU kernel.")]
    native_operators: Annotated[tuple[OperatorName, ...], _about("Further overloads that run on the chip.")] = ()
    fallback_operators: Annotated[
        tuple[OperatorName, ...], _about("Overloads that fall back to the CPU despite the table.")
    ] = ()
    npu_operator_table: Annotated[
        Path, _about("The table that says which `npu_*` operators check their tensors' devices.")
    ]
    autocast_table: Annotated[Path, _about("The table of what autocast does to each operator.")]
    host_operands_from_cann: Annotated[
        Version | None, _about("The CANN release from which comparisons, `maximum` and `minimum` fetch a CPU operand.")
    ] = None
    reports_bf16: Annotated[bool, _about("What `torch.npu.is_bf16_supported()` returns.")]

    # Dtypes and limits
    kernel_table: Annotated[Path, _about("The table of the aclnn kernel behind each operator's arguments.")]
    dtype_table: Annotated[Path, _about("The table of the dtypes that each aclnn kernel takes.")]
    family: Annotated[str, _about("The family whose rows apply, in each table with a `families` column.")]
    base_family: Annotated[
        str | None, _about("The family whose rows apply to an operator or a kernel that has none for `family`.")
    ] = None
    kernel_dtypes: Annotated[
        dict[str, tuple[str, ...]], _about("Dtype lists that replace the table's, by aclnn kernel.")
    ] = {}
    max_rank: Annotated[Count, _about("The most dimensions that a kernel takes.")]
    condition_tables: Annotated[
        tuple[Path, ...], _about("Tables of operators' conditions, which add to the shipped ones and outrank them.")
    ] = ()

    # Quirks
    channels_last: Annotated[bool, _about("Whether a tensor can be asked for in a channels-last memory format.")]
    casts_to_float64: Annotated[bool, _about("Whether `.double()` gives float64. If not, it gives float32.")]
    legacy_table: Annotated[Path, _about("The table of the operators that are missing without `legacy_kernels`.")]
    withdrawn_operators: Annotated[
        dict[OperatorName, str],
        _about("Operators that this chip refuses in every overload, each with the error's text."),
    ] = {}
    scaled_matmul: Annotated[bool, _about("Whether `_scaled_mm` and `_scaled_grouped_mm` exist.")]
    unfold_backward: Annotated[bool, _about("Whether the gradient of `unfold` stays on the chip.")] = True
    host_operators: Annotated[
        tuple[OperatorName, ...],
        _about("Overloads whose registered kernel always computes on the CPU, fallback enabled or not."),
    ] = ()
    max_pool_mask: Annotated[bool, _about("Whether `max_pool2d` gives an int8 mask in place of int32 indices.")]
    dilated_max_pool: Annotated[bool, _about("Whether max pooling takes a dilation other than 1.")]
    adaptive_pool_indices: Annotated[Literal["int32", "int64"], _about("The dtype of `adaptive_max_pool3d`'s indices.")]
    bag_max_indices: Annotated[
        bool, _about("Whether `_embedding_bag` gives one `max_indices` entry a bag in its sum and mean modes.")
    ]
    max_pool3d_indices: Annotated[bool, _about("Whether `max_pool3d`'s second result really holds indices.")] = True
    index_fill_reads_index: Annotated[
        bool, _about("Whether `index_fill` (not `index_fill_`) reads its index on the host, which waits for it.")
    ] = False
    signbit_compares: Annotated[bool, _about("Whether `signbit` is `x < 0`, which is false for -0.0.")] = False
    stable_sort: Annotated[bool, _about("Whether `sort` is stable even when it is not asked to be.")]
    ctc_alignment: Annotated[Count, _about("The last dimension of `_ctc_loss`'s `log_alpha` is a multiple of this.")]
    composed_multinomial_from: Annotated[
        int, Meta(ge=0), _about("`multinomial` tests no weight once there are this many; with 0 it always does.")
    ] = 0
    multinomial_shares_draws: Annotated[
        bool, _about("Whether the rows of so many weights are sampled with the same random numbers.")
    ] = False

    # Numerics and formats
    uniform_promotion: Annotated[
        bool, _about("Whether a Python number keeps float32 in all arithmetic with a half type, and in no comparison.")
    ] = False
    stepwise_foreach_sub: Annotated[
        bool, _about("Whether the kernel of `_foreach_sub` rounds `alpha * other` to float16 before it subtracts.")
    ] = False
    overflow: Annotated[
        Literal["saturate", "inf_nan", "switchable"],
        _about("What overflow gives. `switchable` is inf and nan unless `INF_NAN_MODE_FORCE_DISABLE=1`."),
    ]
    hf32: Annotated[bool, _about("Whether the cube unit can round float32 inputs to HF32.")]
    hf32_mantissa_bits: Annotated[int, Meta(ge=1, le=23), _about("The precision of HF32.")]
    exact_gelu: Annotated[bool, _about("Whether `gelu` honours `approximate='none'`. If not, it always uses tanh.")]
    legacy_kernels: Annotated[bool, _about("Whether the pre-aclnn kernels exist, and with them `jit_compile=True`.")]
    internal_formats: Annotated[
        Literal["on", "off", "locked_off"], _about("The default of `allow_internal_format`, and whether it can change.")
    ]
    format_table: Annotated[Path, _about("The table of the operators that take no tensor in an internal format.")]
    strict_internal_formats: Annotated[
        bool,
        _about("Without `legacy_kernels`: whether an internal format that needs one is refused, or only noted."),
    ] = True
    copies_whole_nz: Annotated[
        bool, _about("Without `legacy_kernels`: whether `copy_` runs between like, whole tensors in FRACTAL_NZ.")
    ] = False
    captures_dropout: Annotated[
        bool, _about("Whether a graph can capture dropout, attention with dropout, and `exponential_`.")
    ] = True
    aclnn_format_cast_from_cann: Annotated[
        Version | None, _about("The CANN release from which aclnn, not a legacy kernel, casts between ND and NZ.")
    ] = None
    float32_conv3d_weights: Annotated[
        bool, _about("Whether `Module.to` under `jit_compile=True` keeps Conv3d weights in float32, not float16.")
    ] = True

    # Streams and graphs
    streams_per_pool: Annotated[int, Meta(ge=1, le=1024), _about("Streams in each priority's pool.")]
    sync_launch_streams: Annotated[int, Meta(ge=1, le=1024), _about("Streams in the pool of `SyncLaunchStream`.")]
    graph_capture: Annotated[bool, _about("Whether `NPUGraph` can capture.")]
    foreach_optimizers: Annotated[bool, _about("Whether optimisers default to their foreach form.")]

    # Fused operators and collectives
    fused_tables: Annotated[
        tuple[Path, ...],
        _about("The tables of facts about the `npu_*` operators. A later one outranks an earlier one."),
    ]
    collective_table: Annotated[Path, _about("The table of facts about `hccl`.")]

    # Compiler
    dvm: Annotated[bool, _about("Whether DVM knows the chip.")]
    dvm_promotes_bf16: Annotated[bool, _about("Whether DVM's vector operators cast bfloat16 operands to float32.")]
    dvm_int64: Annotated[bool, _about("Whether operators on int64 are fused.")]
    dvm_gathers: Annotated[bool, _about("Whether a DVM kernel can use `gather_load`.")]
    dvm_matmul_inner_limit: Annotated[
        Count | None, _about("The longest inner axis of a fused matmul. With a limit, the length must be static.")
    ] = None
    dvm_backend: Annotated[bool, _about("Whether the release's Inductor has the `dvm` backend.")] = True
    dvm_small_matmul: Annotated[
        int,
        Meta(ge=0),
        _about("A matmul is not fused if both of its result's last lengths are static and at most this. 0: no limit."),
    ]
    dvm_fuses_host_tensors: Annotated[bool, _about("Whether a node with a CPU tensor can be fused.")]
    dvm_fuses_reshape: Annotated[bool, _about("Whether the `dvm` backend takes reshapes into its kernels.")]
    dvm_reserved_buffer: Annotated[Size, _about("The part of `unified_buffer` that tiles cannot use.")]
    tiling_buffer: Annotated[Size, _about("The unified buffer that the search for tile candidates assumes.")]
    persistent_reduction: Annotated[Count, _about("The longest reduction that is held whole in one tile.")]
    mlir_backend: Annotated[bool, _about("Whether `npu_backend` can be `mlir`.")]
    triton: Annotated[bool, _about("Whether Triton-Ascend compiles for the chip, which it knows by `device_name`.")] = (
        True
    )

    # Allocator
    allocation_padding: Annotated[Size, _about("Bytes added to each request.")]
    unpadded_from_cann: Annotated[Version | None, _about("The CANN release from which no padding is added.")] = None
    min_block: Annotated[Size, _about("Requests are rounded up to a multiple of this.")]
    small_request: Annotated[Size, _about("The largest request that the small pool serves.")]
    small_segment: Annotated[Size, _about("What the small pool reserves at a time.")]
    medium_request: Annotated[Size, _about("Requests below this share segments of `medium_segment`.")]
    medium_segment: Annotated[Size, _about("What the large pool reserves for a medium request.")]
    large_rounding: Annotated[Size, _about("Larger segments are rounded up to a multiple of this.")]

    # Rates, for estimates of time
    clock_mhz: Annotated[Rate | None, _about("The cores' clock.")] = None
    cube_operations: Annotated[
        dict[str, Rate], _about("By dtype, a cube core's operations in a cycle. A multiply-add is two.")
    ] = {}
    vector_operations: Annotated[Rate | None, _about("The same for a vector core, in float32.")] = None
    memory_bandwidth: Annotated[Rate | None, _about("The peak of reads plus writes, in GB/s.")] = None
    efficiency: Annotated[
        dict[str, tuple[Rate, Rate]],
        _about("By class of kernel, or `default`: the shares that it reaches of the peak rate and bandwidth."),
    ] = {}
    kernel_microseconds: Annotated[
        dict[str, Delay], _about("By class of kernel, or `default`: the device's time in one that has no work.")
    ] = {}
    gap_microseconds: Annotated[Delay, _about("The device's idle time between two kernels.")] = 0
    launch_microseconds: Annotated[Delay, _about("The host's time for each kernel, Python and views included.")] = 0
    host_bandwidth: Annotated[Rate | None, _about("What copies to and from the host reach, in GB/s.")] = None
    linked_devices: Annotated[Count, _about("How many devices the links of one server join.")] = 8
    links: Annotated[Count, _about("A device's links. A group of n devices uses at most n - 1 of them.")] = 1
    link_bandwidth: Annotated[Rate | None, _about("What collectives reach on one link, one way, in GB/s.")] = None
    network_bandwidth: Annotated[Rate | None, _about("The same for one device's traffic between servers.")] = None
    collective_microseconds: Annotated[Delay, _about("The time of a collective that moves nothing.")] = 0

    def __post_init__(self) -> None:
        for name in set(self.plugins) & set(self.disabled_plugins):
            raise ValueError(f"key 'disabled_plugins': {name!r} is in 'plugins' too. Give both keys, with it in one")
        for key in ("memory", "min_block", "small_segment", "medium_segment", "large_rounding"):
            if not getattr(self, key):
                raise ValueError(f"key '{key}': Expected a size above zero")
        for smaller, larger in (
            ("devices", "max_devices"),
            ("system_memory", "memory"),
            ("small_request", "small_segment"),
            ("medium_request", "medium_segment"),
        ):
            if getattr(self, smaller) > getattr(self, larger):
                raise ValueError(
                    f"key '{smaller}': {getattr(self, smaller)} is more than '{larger}', {getattr(self, larger)}"
                )


class Profile(Facts, frozen=True, kw_only=True):
    """A chip. Each profile key is an attribute, and so are these."""

    torch_npu_version: str
    """The release of torch_npu whose rules apply."""
    name: str
    """Such as `ascend910b`, whichever variant this is."""
    file: Path
    """The YAML file."""
    aliases: tuple[str, ...]
    """Its short forms."""
    variants: tuple[str, ...]
    """The device names of all its variants."""
    evidence: dict[str, Evidence]
    """The `source` and `confidence` of each key that a file gives."""
    origins: dict[str, Path] = {}
    """The file that gives each key: `file`, or one that it extends."""
    doubted: frozenset[str] = frozenset()
    """The keys that a file gives with the confidence `inferred` or `unknown`."""

    def __hash__(self) -> int:
        """So that a plugin can cache by profile, though some facts are mappings."""
        return hash((self.file, self.device_name))

    @property
    def capacity(self) -> int:
        """Bytes of device memory that programs can use."""
        return self.memory - self.system_memory

    @property
    def _releases(self) -> Releases:
        return Releases(releases.load(self.torch_npu_version), self.cann_version)

    def predates(self, op: str) -> bool:
        """Whether an aten overload is one that the torch of `torch_npu_version` does not have."""
        return op.startswith("aten::") and op.removeprefix("aten::") not in self._releases.torch_npu.section("aten")

    def listing(self, op: Operator) -> str | None:
        """Which of `fallback_operators`, `native_operators` and `host_operators` has the overload, if any.

        A name in a user's list stands for its in-place and `out=` forms too, unless a list names those themselves.
        """
        keys = [key for key in OPERATOR_LISTS if getattr(self, key)]
        if named := next((key for key in keys if op.name in getattr(self, key)), None):
            return named
        own = (key for key in keys if columns.own_files(self.origins.get(key, ())))
        return next((key for key in own if op.functional in getattr(self, key)), None)

    def grounds(self, *keys: str) -> Evidence:
        """The evidence for refusing a call because of some keys: that of a doubted one, or else of the first.

        A value that is given without a confidence is firm, and so is an optional key's default.
        """
        for key in keys:
            if key in self.doubted:
                return self.evidence[key]
        given = self.evidence.get(keys[0])
        return Evidence(given.source if given else f"the default of {keys[0]}", "source")

    def _grouped(self, path: Path, column: str) -> Mapping[str, list[tables.Row]]:
        return tables.grouped(path, self.family, column, self._releases, self.base_family)

    def family_rows(self, key: str, name: str) -> Sequence[tables.Row]:
        """This chip's rows for an overload in `kernel_table`, or for a kernel in `dtype_table`, in their order."""
        return self._grouped(getattr(self, key), columns.TABLES[key].key[0]).get(name, ())

    @property
    def all_condition_tables(self) -> tuple[Path, ...]:
        """The shipped ones, and then `condition_tables`."""
        return *columns.shipped_files("condition_tables"), *self.condition_tables

    def extracted_conditions(self, op: str) -> dict[str, tables.Row]:
        """The rows that a script has drawn from the source, less those that `conditions` replace."""
        name, written = op.removeprefix("aten::"), self.conditions(op)
        path = columns.extracted_file(op)
        rows = self._grouped(path, "op").get(name, ()) if path else ()
        return {row["id"]: row for row in rows if row["id"] not in written}

    def conditions(self, op: str) -> dict[str, tables.Row]:
        """The condition tables' rows for an overload such as `aten::add.Tensor`, on this chip, by id."""
        groups = (self._grouped(path, "op") for path in self.all_condition_tables)
        return {row["id"]: row for group in groups for row in group.get(op.removeprefix("aten::"), ())}

    def table(self, key: str) -> Mapping[tuple[str, ...], tables.Row]:
        """The rows of a table without families, such as `format_table`, by the cells that name their subject."""
        return tables.keyed(getattr(self, key), columns.TABLES[key].key, self._releases)

    def own_rows(self, key: str) -> list[tables.Row]:
        """The rows that a user has added to or changed in the tables of a key such as `dtype_table`, for checking."""
        return [row for path in columns.own_files(getattr(self, key)) for row in columns.own_rows(key, path)]

    def shipped_rows(self, key: str) -> list[tables.Row]:
        """The rows of npu-emu's own tables for that key, whichever tables this profile names."""
        return columns.shipped_rows(key)

    def error(self, key: str, value: str, problem: str) -> ProfileError:
        """The error to raise for a value under a key. It names the file and the line."""
        file = self.origins.get(key, self.file)
        return ProfileError(f"{file}, line {document.line_of(file, key, value)}: key {key!r}: {problem}")

    def fused_fact(self, op: str, name: str) -> tables.Fact | None:
        """What `fused_tables` say of an overload such as `npu::npu_rms_norm` on this chip."""
        facts = tables.facts(self.fused_tables, self.family, self._releases, self.base_family)
        overload = op.removeprefix("npu::")
        return facts.get((overload, name)) or facts.get((overload.partition(".")[0], name))

    def collective_fact(self, name: str) -> tables.Fact:
        """What `collective_table` says of this chip under a name such as `reduced_dtypes`."""
        fact = tables.facts((self.collective_table,), self.family, self._releases, self.base_family).get(("", name))
        if fact is None:
            raise ProfileError(f"{self.collective_table}: no row gives {name!r} for {self.family!r} or for '*'.")
        return fact

    def table_row(self, op: str, layout: str = "dense") -> tables.Row | None:
        """The operator table's row for an overload such as `aten::add.Tensor`, if torch_npu has a kernel for it."""
        key, release = (op.removeprefix("aten::"), layout), self._releases.torch_npu
        has_kernel, row = key[0] in release.section(f"kernels {layout}"), self.table("operator_table").get(key)
        if key in tables.index(_SHIPPED_OPERATORS, "op", "layout"):
            return row if has_kernel else None
        return row or (tables.Row(op=key[0], layout=layout, runs="device") if has_kernel else None)
