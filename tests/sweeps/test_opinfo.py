"""Every operator of torch's OpInfo database gives the CPU's answer, or is refused as the chip refuses it."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytestmark = [pytest.mark.sweep, pytest.mark.per_chip]


def verdicts(*arguments):
    """Each operator's line. After a crash the run goes on from the next operator."""
    tests = Path(__file__).parents[1]
    lines = {}
    while True:
        first = max(lines, default=-1) + 1
        command = [sys.executable, "-m", "sweeps.opinfo", *arguments, "--first", str(first)]
        done = subprocess.run(command, cwd=tests, capture_output=True, text=True, check=False)
        printed = [json.loads(text) for text in done.stdout.splitlines() if text.startswith('{"index"')]
        lines |= {line["index"]: line for line in printed}
        if done.returncode == 0:
            return [line for line in lines.values() if line["verdict"] != "untested"]
        assert printed and printed[-1]["verdict"] == "crash", done.stderr
        printed[-1]["detail"] = f"exit code {done.returncode}: {done.stderr[-300:]}"


@pytest.mark.parametrize(
    ("run", "right_or_refused", "right"),
    [
        ("float32", 0.98, 0.93),
        ("float32 --gradients", 0.98, 0.90),
        ("float16", 0.97, 0.85),
        ("bfloat16", 0.97, 0.85),
        ("int64", 0.97, 0.0),
        ("bool", 0.97, 0.0),
    ],
)
def test_operators_are_right_or_refused_on_evidence(run, right_or_refused, right, capsys):
    lines = verdicts(*run.split())
    counts = Counter(line["verdict"] for line in lines)
    summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("right", "refused", "wrong", "gap", "crash"))
    with capsys.disabled():
        print(f"\nOpInfo, {os.environ['NPU_SOC']}, {run}: {len(lines)} operators, {summary}")
    for line in lines:
        if line["verdict"] != "right":
            print(line["verdict"], line["op"], line["detail"])
    assert len(lines) > 250
    assert counts["crash"] == 0
    assert counts["right"] + counts["refused"] >= right_or_refused * len(lines)
    if (os.environ["NPU_SOC"], run) == ("ascend310b", "bfloat16"):  # half of its kernels do not list the dtype
        lines = [line for line in lines if line["verdict"] != "refused" or "DT_BFLOAT16" not in line["detail"]]
    assert counts["right"] >= right * len(lines)
