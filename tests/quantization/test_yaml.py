"""Config files as people save them, and as they get them wrong."""

import codecs
import io
import re
import sys

import pytest
import yaml
from torch import nn

from qk.quantization.config import ModuleQuantizerConfig, QATSchedule, QuantizerConfig, _yaml
from qk.quantization.config._resolve import ModuleConfigs
from qk.quantization.spec import PerBlockGranularity, QuantizationSpec, StaticQParamsCalculator

CLEAN = """\
quantization_spec:
  w4: &w4 {dtype: int4, granularity: {type: per_block, axis: 1, block_size: 32}}
quantization_config:
  execution_mode: eager
  quantize_bias: true
  global_config:
    op_input_spec:
      0: {dtype: int8, float_range: [null, 6]}
    qat_schedule:
      enable_fake_quant: 150
      disable_observer: 2000
      freeze_batch_norm: null
  module_type_configs:
    torch.nn.Linear: {op_state_spec: {weight: *w4}}
  module_name_configs:
    head: null
"""
W4 = QuantizationSpec("int4", granularity=PerBlockGranularity(1, 32))
EXPECTED = QuantizerConfig(
    ModuleQuantizerConfig(
        {0: QuantizationSpec(float_range=(None, 6))}, qat_schedule=QATSchedule(0, 150, 2000)
    ),
    {"torch.nn.Linear": ModuleQuantizerConfig(op_state_spec={"weight": W4})},
    {"head": None},
    "eager",
    quantize_bias=True,
)


@pytest.fixture(params=[_yaml._LOADER, yaml.SafeLoader], ids=["libyaml", "python"])
def load(request, tmp_path, monkeypatch):
    """Saves text or bytes as qat.yaml and reads it, with each of PyYAML's parsers."""
    monkeypatch.setattr(_yaml, "_LOADER", request.param)

    def load(content):
        path = tmp_path / "qat.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return QuantizerConfig.from_yaml(path)

    return load


def edited(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new, 1)


SAME = {
    "clean": CLEAN,
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "comments": "# réglages\n" + CLEAN.replace("\n", "  # a: b\n\n"),
    "document markers": f"%YAML 1.1\n---\n{CLEAN}...\n",
    "no last newline": CLEAN.rstrip(),
    "upper case": edited("int8", "INT8").replace("eager", "EAGER").replace("true", "True"),
    "torch dtype": edited("int8", "torch.int8"),
    "quoted": re.sub(r"(?<= )(\d+|null|true)\b", r'"\1"', CLEAN),
    "exponent": edited("2000", "2e3"),
    "float": edited("2000", "2.0e+3"),
    "underscore": edited("2000", "2_000"),
    "leading zero": edited("150", "0150"),
    "inf": edited("norm: null", "norm: .inf").replace("[null", "[-.INF"),
    "python's none": CLEAN.replace("null", "None"),
    "tilde": CLEAN.replace("null", "~"),
    "no value": edited("head: null", "head:"),
    "yes": edited("true", "yes"),
    "standard tag": edited("150", "!!int 150"),
    "merge": edited("*w4", "{<<: *w4, qscheme: symmetric}"),
    "merge overridden": edited("{dtype: int8,", "{dtype: int8, <<: *w4, granularity: per_tensor,"),
    "first merge wins": edited("*w4", "{<<: [*w4, {dtype: int2}]}"),
    "just under the limit": CLEAN + "#" * (1_000_000 - len(CLEAN)),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_same_config(content, load):
    assert load(content) == EXPECTED


def test_paths_and_open_files(tmp_path):
    path = tmp_path / "qat.yaml"
    path.write_text(CLEAN, encoding="utf-8-sig")
    with path.open(encoding="utf-8") as text, path.open("rb") as binary:
        for source in (path, str(path), text, binary, io.StringIO(CLEAN)):
            assert QuantizerConfig.from_yaml(source) == EXPECTED
    with pytest.raises(ValueError, match=r"wrap YAML text in io\.StringIO"):
        QuantizerConfig.from_yaml(CLEAN)
    with pytest.raises(FileNotFoundError):
        QuantizerConfig.from_yaml(tmp_path / "absent.yaml")


def test_module_names_stay_text(load):
    names = ["0", "1.10", "010", "on", "no", "null"]
    config = load(edited("    head: null\n", "".join(f"    {name}: null\n" for name in names)))
    assert list(config.module_name_configs) == names


FAULTS = {
    "typo": (edited("qat_schedule", "qat_shedule"), "9: .*'qat_shedule'; did you mean 'qat_schedule'"),
    "typo at the top": (edited("_config:", "_confg:"), "3: .*did you mean 'quantization_config'"),
    "typo in an anchor": (edited("block_size", "blocksize"), "2: .*did you mean 'block_size'"),
    "bad value": (edited("int8", "int9"), "8: .*op_input_spec.0.dtype: unknown dtype 'int9'"),
    "bad number": (edited("2000", "2,000"), "11: .*disable_observer: expected a number, not '2,000'"),
    "fraction": (edited("150", "1.5"), "10: .*enable_fake_quant: .*fractional"),
    "out of order": (edited("2000", "100"), "11: .*cannot come before"),
    "not a mapping": (edited("head: null", "head: false"), "16: .*expected `key: value`.*not 'false'"),
    "no space": (edited("head: null", "head:null"), "15: .*expected `key: value`.*'head:null'"),
    "bad regex": (edited("head:", "head(:"), "16: .*not a regular expression"),
    "duplicate": (CLEAN + "    head: {}\n", "17: duplicate key 'head', first given on line 16"),
    "quoted duplicate": (CLEAN + "    'head': {}\n", "17: duplicate key 'head'"),
    "tab": (edited("    head", "\thead"), "16: found a tab"),
    "tab after spaces": (edited("      disable", "   \tdisable"), "11: found a tab"),
    "bare star": (edited("0: {", "*: {"), '8: .*needs quotes, as in "\\*"'),
    "no-break space": (edited("mode: eager", "mode:\xa0eager"), "4: found a no-break space"),
    "code fence": (f"```yaml\n{CLEAN}```", "1: .*cannot start any token: '```yaml'"),
    "indentation": (edited("  quantize_bias", " quantize_bias"), "5: "),
    "unknown alias": (edited("*w4", "*w8"), r"14: \*w8 needs a complete &w8"),
    "cycle": (edited("int4,", "*w4,"), r"2: \*w4 needs a complete &w4"),
    "bad merge": (edited("*w4", "{<<: int4}"), "14: << takes a mapping"),
    "list as a key": (edited("head:", "[a, b]:"), "16: a key must be plain text"),
    "two documents": (f"{CLEAN}---\n{CLEAN}", "17: expected a single document"),
    "not utf-8": (edited("eager", "eager  # été").encode("cp1252"), "4: .*save the file as UTF-8"),
    "no section": ("quantization_spec: {}\n", "1: quantization_config: .*required"),
    "no heading": ("global_config: {}\n", "1: 'global_config' belongs under quantization_config"),
    "empty section": ("quantization_config:\n", "1: quantization_config: expected `key: value`"),
    "a list": ("- int8\n", "1: expected `key: value`"),
    "empty": ("# nothing\n", " the file is empty"),
    "too large": (CLEAN + "#" * (1_000_001 - len(CLEAN)), " .*larger than 1 MB"),
    "too deep": ("a: " + "[" * 900, "1: nested more than 64 deep"),
    "too deep by aliases": (
        "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(1000)),
        r"\d+: nested more than 64 deep",
    ),
    "expands too far": (
        "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(30)),
        "7: aliases expand this file past 1 MB",
    ),
    "merges expand too far": (
        "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(30)),
        r"\d+: aliases expand this file past 1 MB",
    ),
}


@pytest.mark.parametrize(("content", "message"), FAULTS.values(), ids=FAULTS)
def test_faults_give_the_file_and_line(content, message, load):
    with pytest.raises(ValueError, match=rf"qat\.yaml:{message}"):
        load(content)


def test_every_fault_is_listed_once(load):
    content = (
        edited("int4", "int5")
        .replace("eager", "eagre")
        .replace("head: null", "head: {op_input_spec: {0: *w4}}")
    )
    with pytest.raises(ValueError, match="int5") as error:
        load(content)
    assert re.findall(r"qat\.yaml:(\d+)", str(error.value)) == ["2", "4"]


def test_a_file_runs_and_imports_nothing(load, tmp_path, monkeypatch):
    (tmp_path / "named_by_a_file.py").write_text("class Layer: pass")
    monkeypatch.syspath_prepend(tmp_path)
    for value in (
        f"!!python/object/apply:os.mkdir ['{tmp_path}/made']",
        "!!python/name:named_by_a_file.Layer",
    ):
        with pytest.raises(ValueError, match=r"16: the tag !!python/.* is not allowed"):
            load(edited("head: null", f"head: {value}"))
    with pytest.raises(ValueError, match="unknown QParamsCalculatorBase"):
        load(edited("dtype: int8", "qparam_calculator_cls: named_by_a_file.Layer"))
    with pytest.raises(ValueError, match="no module of type"):
        ModuleConfigs(load(edited("torch.nn.Linear", "named_by_a_file.Layer")), nn.Linear(1, 1))
    assert "named_by_a_file" not in sys.modules
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "config",
    [
        EXPECTED,
        QuantizerConfig(),
        QuantizerConfig(None, {nn.Conv2d: {"op_input_spec": {}, "qat_schedule": {}}}),
        QuantizerConfig.presets.w4_per_block().only_for("z", "a", "", r"1\.10", "<<"),
        QuantizerConfig(
            ModuleQuantizerConfig(
                {"*": QuantizationSpec("uint2", "asymmetric", "per_token", (-1e-8, None), "dynamic")},
                {1: QuantizationSpec("int16", granularity=PerBlockGranularity(None, (-1, 4)))},
            )
        ),
    ],
)
def test_round_trip(config, tmp_path):
    path, stream = tmp_path / "saved.yaml", io.StringIO()
    assert config.to_yaml(path) == config.to_yaml(stream) == stream.getvalue() == path.read_text()
    loaded = QuantizerConfig.from_yaml(path)
    assert loaded == config == QuantizerConfig.from_dict(yaml.safe_load(config.to_yaml()))
    assert list(loaded.module_name_configs) == list(config.module_name_configs)


def test_a_failed_save_keeps_the_old_file(tmp_path):
    class Unregistered(StaticQParamsCalculator):
        pass

    path = tmp_path / "saved.yaml"
    path.write_text(CLEAN)
    config = QuantizerConfig({"op_input_spec": {0: {"qparam_calculator_cls": Unregistered}}})
    with pytest.raises(ValueError, match="cannot name Unregistered"):
        config.to_yaml(path)
    assert path.read_text() == CLEAN
