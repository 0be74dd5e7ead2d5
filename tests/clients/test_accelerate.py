import socket
from pathlib import Path

import pytest

from support import run_python

pytestmark = pytest.mark.clients

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed_accelerate.py"


@pytest.mark.parametrize("chip", ["ascend910b", "ascend950"])
def test_accelerate_launch_on_two_ranks_matches_one_process(chip, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    done = run_python(
        "from accelerate.commands.accelerate_cli import main; main()",
        *f"launch --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}".split(),
        EXAMPLE,
        NPU_SOC=chip,
        GLOO_SOCKET_IFNAME="lo",
        HF_HOME=str(tmp_path),  # no saved configuration
    )
    assert "MULTI_NPU over hccl matches one process" in done.stdout
