import msgspec
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import npu_emu
from npu_emu import ProfileError
from npu_emu.config import Settings
from npu_emu.soc import tables
from npu_emu.soc.loader import Catalog
from npu_emu.soc.profile import Facts, Version
from support import CHIPS

GIB = 2**30
load = Catalog().load


@pytest.fixture
def write(tmp_path):
    def write(content, name="chip.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("spelling", "name", "device_name", "number"),
    [
        ("ascend910b", "ascend910b", "Ascend910B1", 220),
        ("Ascend910B", "ascend910b", "Ascend910B1", 220),
        ("A2", "ascend910b", "Ascend910B1", 220),
        (" 910b ", "ascend910b", "Ascend910B1", 220),
        ("ascend910b4-1", "ascend910b", "Ascend910B4-1", 225),
        ("310B4", "ascend310b", "Ascend310B4", 243),
        ("9391", "ascend910_9391", "Ascend910_9391", 250),
        ("a3", "ascend910_9391", "Ascend910_9391", 250),
        ("Ascend910_9362", "ascend910_9391", "Ascend910_9362", 255),
        ("950", "ascend950", "Ascend950PR_9579", 260),
        ("ASCEND950DT_95A1", "ascend950", "Ascend950DT_95A1", 260),
    ],
)
def test_spellings(spelling, name, device_name, number):
    profile = load(spelling)
    assert (profile.name, profile.device_name, profile.soc_version) == (name, device_name, number)


def test_a_variant_changes_the_size():
    profile = load("Ascend910B4")
    assert (profile.memory, profile.vector_cores) == (32 * GIB, 40)


@pytest.mark.parametrize("chip", CHIPS)
def test_every_shipped_fact_has_a_source(chip):
    for variant in load(chip).variants:
        profile = load(variant)
        assert {field.name for field in msgspec.structs.fields(Facts) if field.required} <= profile.evidence.keys()
        assert [
            key
            for key, evidence in profile.evidence.items()
            if evidence.source.endswith(".yaml") and "/socs/" in evidence.source
        ] == []


def test_a_misspelt_name_lists_the_valid_ones():
    with pytest.raises(ProfileError, match="Did you mean 'ascend950'") as caught:
        load("ascnd950")
    assert all(chip in str(caught.value) for chip in CHIPS)


def test_a_users_profile_drives_the_device(write):
    write("extends: Ascend910B4\nmemory: 8GiB\nsystem_memory: 0\n", "base.yaml")
    path = write(
        "extends: base.yaml\ndevices: 2\ncann_version: 8.10\n"
        "fallback_operators: [sin]\nnative_operators: [aten::fmax.out]\n"
    )
    with npu_emu.use(path) as profile, npu_emu.record() as findings:
        assert (profile.name, profile.cann_version, profile.vector_cores) == ("chip", "8.10", 40)
        assert (torch.npu.device_count(), torch.npu.get_device_properties().total_memory) == (2, 8 * GIB)
        x = torch.ones(2, device="npu")
        torch.fmax(x, x).sin()
    assert [finding.op for finding in findings if finding.kind == "fallback"] == ["aten::sin"]


def test_a_profile_that_leaves_out_every_optional_key_drives_the_device(write):
    """As one does that was written before those keys existed."""
    shipped = load("910b")
    required = {each.name: getattr(shipped, each.name) for each in msgspec.structs.fields(Facts) if each.required}
    path = write(
        msgspec.json.encode(required, enc_hook=lambda value: int(value) if isinstance(value, int) else str(value))
    )
    with npu_emu.use(path) as profile:
        assert {profile.grounds(key).confidence for key in Facts.__struct_fields__} == {"source"}
        assert (torch.ones(2, device="npu") * 3 > 2).all()


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfextends: 950\r\nmemory: 16GiB\r\n",
        "extends: A5\nmemory: 16 gib\n".encode("utf-16"),
        "extends: A5\nmemory: 16\N{NO-BREAK SPACE}GiB\n".encode("utf-8-sig"),
        b"\xfe\xff" + "extends: A5\r\nmemory: 16 GIB".encode("utf-16-be"),
        "extends:\tAscend950\t# ours\rmemory:\t16384 MiB \r\r",
        "extends: a5\nmemory: 017179869184",
        "extends: 950\nmemory: 17_179_869_184\nfamily: 950\nname: 950\ndevices: 08",
        "---\nformat: 1\nextends: 'ascend950'  # ours\n"
        "memory: {value: 17179869184, source: a ruler, confidence: Inferred}\n",
    ],
)
def test_files_as_people_save_them(write, content):
    profile = load(write(content))
    assert (profile.memory, profile.soc_version) == (16 * GIB, 260)


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12)
)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("extends: a2\nmemroy: 1 GiB", "unknown key 'memroy'. Did you mean 'memory'"),
        ("extends: a2\nmemory: lots", "key 'memory': Expected a size"),
        ("extends: a2\ndevices: 0", "key 'devices': Expected `int` >= 1"),
        ("extends: a2\ndevices: 33", "key 'devices': 33 is more than 'max_devices'"),
        ("extends: a2\ndevices: {value: 2, confidense: source}", "unknown key 'devices.confidense'"),
        ("extends: a2\ndevices: {source: x}", "key 'devices' has no 'value'"),
        ("extends: a2\noverflow: saturated", "key 'overflow'.*Did you mean 'saturate'"),
        ("extends: a2\noperator_table: none.tsv", "key 'operator_table': There is no file"),
        ("extends: a2\nvariants: {X: {memroy: 1}}", "unknown key 'variants.X.memroy'"),
        ("extends: a2\ndevices: 2\ndevices: 3", "line 3.*'devices' is given twice"),
        ("extends: a9", "key 'extends': Unknown SoC 'a9'"),
        ("extends: chip.yaml", "cycle"),
        ("format: 2\nnew_key: 1", "reads format 1, not 2"),
        ("devices: 2", "missing keys: device_name"),
        ("", "the file is empty"),
        ("extends: a2\nmemory:64GiB\n\ndevices: 2", "line 2, 'memory:64GiB'.*could not find expected ':'"),
        ("extends: a2\n---\n", "line 2.*found another document"),
        ("extends: a2\noperator_table:", "key 'operator_table': Expected the path of a table"),
        ("- a", "found a list"),
        ("variants:\n\tX: {}", r"line 2, .\\tX"),
        ("name: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: " + "[" * 100 + "]" * 100, "nested more than"),
        ("extends:\N{NO-BREAK SPACE}a2\ndevices: 2", "line 2"),
        ("```yaml\nextends: a2\n```", "line 1, '```yaml"),
        ("extends: a2\nMemory: 1 GiB", "unknown key 'Memory'. Did you mean 'memory'"),
        ("extends: a2\nmemory: 1,5 GiB", "Expected a size"),
        ("extends: a2\ndevices: !!bool maybe", "line 2.*'maybe' is no bool"),
        ("extends: a2\n# café".encode("cp1252"), "line 2.*Save it as UTF-8"),
        ("extends: a2\noperator_table: ~nobody-at-all/x.tsv", "There is no file"),
        pytest.param("devices: 1" + ":1" * 400_000, "line 1 is longer than 4096", id="base 60"),
        pytest.param(BOMB, "aliases expanded", id="bomb"),
        pytest.param("#" * 2**21, "larger than 1 MiB", id="huge"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(write, content, cause):
    path = write(content)
    with pytest.raises(ProfileError, match=cause) as caught:
        load(path)
    assert str(path) in str(caught.value)


def test_extends_stops_at_its_limit(write):
    chain = [write(f"extends: {f'{number - 1}.yaml' if number else 'a2'}", f"{number}.yaml") for number in range(40)]
    assert load(chain[20]).soc_version == 220
    with pytest.raises(ProfileError, match="more than 32 deep"):
        load(chain[-1])


def test_tables_as_people_save_them(write):
    text = "# ours\nop\twhere\n\nsin\tcpu\n"
    for number, content in enumerate([text.encode("utf-8-sig"), text.replace("\n", "\r\n"), text.replace("\n", "\r")]):
        assert tables.rows(write(content, f"{number}.tsv"), "op") == ({"op": "sin", "where": "cpu"},)
    from_a_spreadsheet = '"# ours, for now"\t\r\nOp \twhere\r\n\t\r\nsin\t"cpu,npu"\r\ncos\r\n'
    assert tables.rows(write(from_a_spreadsheet, "sheet.tsv"), "op") == (
        {"op": "sin", "where": "cpu,npu"},
        {"op": "cos", "where": ""},
    )
    for content, cause in [
        ('op\n"sin\ncos\n', "cannot read the table"),
        (text.encode("utf-16"), "UTF-8"),
        ("op,where", "separated by tabs"),
        (text * 2**19, "8 MiB"),
    ]:
        with pytest.raises(ProfileError, match=cause):
            tables.rows(write(content, f"bad{len(content)}.tsv"), "op")


def test_a_familys_own_fact_outranks_the_one_for_all(write):
    header = "fact\tfamilies\tvalue\tconfidence\tsource\n"
    write(header + "no_product\t950,910B\tint8, int16\tsource\tours\nno_product\t*\t\tunknown\t\n", "hccl.tsv")
    own, other = (load(write(f"extends: {chip}\ncollective_table: hccl.tsv")) for chip in ("910b", "310b"))
    assert (own.collective_fact("no_product").items, other.collective_fact("no_product").items) == (
        ["int8", "int16"],
        [],
    )
    with pytest.raises(ProfileError, match="hccl.tsv: no row gives 'documented'"):
        own.collective_fact("documented")
    write(header + "documented\t*\tyes\tsure\tours\n", "typo.tsv")
    with pytest.raises(ProfileError, match="typo.tsv.*confidence 'sure'"):
        load(write("extends: a2\ncollective_table: typo.tsv")).collective_fact("documented")


def test_variables_as_people_set_them(monkeypatch):
    """An env file with Windows line ends leaves a carriage return in each."""
    for name, value in [("NPU_EMU_DEVICES", " 02\r"), ("NPU_EMU_NUMERICS", "HOST\r")]:
        monkeypatch.setenv(name, value)
    settings = Settings.from_environment()
    assert (settings.devices, settings.chip_numerics, load("Ascend910B\r").name) == (2, False, "ascend910b")


def test_a_small_memory_keeps_the_chips_usable_share(write):
    assert load("a2").capacity / GIB == pytest.approx(60.96, abs=0.005)
    assert load(write("extends: a2\nmemory: 1 GiB")).capacity == GIB


def test_a_name_that_looks_like_a_number_keeps_its_spelling(write):
    profile = load(write("extends: 910_9382\nfamily: 910_93\naliases: [0950]\ndevices: 010"))
    assert (profile.soc_version, profile.family, profile.aliases, profile.devices) == (
        253,
        "910_93",
        ("0950",),
        10,
    )


def test_an_added_chip_cannot_hide_behind_a_short_form(write):
    with pytest.raises(ProfileError, match="'910b4' is already taken"):
        Catalog(lambda: [write("extends: a2\naliases: [910b4]")]).names()


@pytest.mark.parametrize("name", ["sin", "aten::sin", str(torch.ops.aten.sin.default), "torch.ops.aten.sin"])
def test_operators_as_people_name_them(write, name):
    path = write(f"extends: a2\nwithdrawn_operators: {{{name}: no sines}}")
    with npu_emu.use(path), pytest.raises(RuntimeError, match="no sines"):
        torch.ones(2).npu().sin()


@pytest.mark.parametrize("name", ["sinn", "add.Tensor", "npu::npu_rms_nrom"])
def test_a_misspelt_withdrawn_operator_is_named(write, name):
    path = write(f"extends: a2\nwithdrawn_operators:\n  {name}: gone")
    with pytest.raises(ProfileError, match=f"'withdrawn_operators'.*{name}"), npu_emu.use(path):
        torch.npu.init()


def test_a_misspelt_operator_is_named(write):
    path = write("extends: a2\nfallback_operators: [aten::sinn]")
    with pytest.raises(ProfileError, match="'fallback_operators'.*Did you mean 'aten::sin'"), npu_emu.use(path):
        torch.npu.init()


def test_cann_versions_are_ordered():
    ascending = ["8.2.RC1", "8.3.T1", "8.3.RC1.alpha001", "8.3.RC1", "8.3.RC2", "8.3.0", "8.10", "9.1.0"]
    assert [[Version(a).at_least(b) for b in ascending] for a in ascending] == [
        [i >= j for j in range(8)] for i in range(8)
    ]


_scalars = (
    st.none() | st.booleans() | st.integers(-5, 2**70) | st.text(max_size=6) | st.sampled_from(["a2", "4 GiB", "9.1"])
)
_keys = st.sampled_from(
    [*Facts.__struct_fields__, "extends", "variants", "aliases", "name", "format", "value", "source"]
)
_values = st.recursive(
    _scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_keys | st.integers(), inner, max_size=2)
)


@settings(max_examples=300)
@given(st.dictionaries(_keys, _values, max_size=2))
def test_a_generated_profile_loads_or_fails_clearly(tmp_path_factory, keys):
    path = tmp_path_factory.getbasetemp() / "generated.yaml"
    path.write_text(yaml.safe_dump({"extends": "a2"} | keys, sort_keys=False))
    try:
        with npu_emu.use(path) as profile:  # operators' names are checked only now, since that needs torch
            assert torch.npu.device_count() == profile.devices
    except ProfileError as error:
        assert str(path) in str(error)
