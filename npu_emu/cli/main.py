"""Parses the command line. Exit codes: 0 for success, 1 for a failed check, 2 for misuse."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from npu_emu.errors import BuildError, ConfigError, PluginError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="npu-emu", description="Huawei Ascend NPUs, emulated for PyTorch.")
    parser.add_argument("--version", action="version", version=f"npu-emu {metadata.version('npu-emu')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    socs = commands.add_parser("socs", help="list the chips, show one, or compare several")
    socs.add_argument("socs", nargs="*", metavar="SOC", help="a name, a variant or a YAML file")
    socs.add_argument("--variants", action="store_true", help="list every variant")

    explain = commands.add_parser("explain", help="show an operator's rule on each chip, with its plugin and source")
    explain.add_argument("op", metavar="OP", help="such as fmax, aten::add.Tensor or npu_rms_norm")
    explain.add_argument("--soc", metavar="A,B", help="the chips to ask (default: all, and the one in NPU_SOC)")

    tile = commands.add_parser("tile", help="print the tiling plan of each kernel that a line of JSON describes")
    tile.add_argument("file", nargs="?", metavar="FILE", help="one JSON object a line (default: standard input)")

    commands.add_parser("plugins", help="list the loaded plugins and their hooks")
    commands.add_parser("doctor", help="check the installation and build the native layer")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    # The commands choose chips themselves; a misspelt NPU_SOC must not stop `import torch` under them.
    options.environment_soc = os.environ.pop("NPU_SOC", "").strip()
    try:
        return import_module(f"npu_emu.cli.{options.command}").run(options)
    except (BuildError, ConfigError, PluginError) as error:
        print(f"npu-emu: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    finally:
        if options.environment_soc:
            os.environ["NPU_SOC"] = options.environment_soc
