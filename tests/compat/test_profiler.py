"""`torch_npu.profiler`."""

import json

import pytest
import torch
from torch_npu import profiler
from torch_npu.npu import mstx

import npu_emu


def spans(file):
    return [event for event in json.loads(file.read_text()) if event["ph"] == "X"]


def test_a_trace_holds_the_operators_and_says_that_its_times_are_the_hosts(tmp_path):
    matrix = torch.ones(3, 5).npu()
    config = profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1, mstx=True)
    activities = [profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU]
    with profiler.profile(activities=activities, record_shapes=True, experimental_config=config) as recording:
        opened = mstx.range_start("mine")
        torch.mm(matrix, matrix.t())
        mstx.range_end(opened)
    recording.export_chrome_trace(file := tmp_path / "trace.json")
    by_name = {event["name"]: event for event in spans(file)}
    product, mine = by_name["aten::mm"], by_name["mine"]
    assert product["args"]["Input Dims"] == [[3, 5], [5, 3]]
    assert mine["ts"] <= product["ts"] <= mine["ts"] + mine["dur"]
    assert {event["args"]["clock"] for event in by_name.values()} == {"host"}
    titles = [event["args"]["name"] for event in json.loads(file.read_text()) if event["name"] == "process_name"]
    assert titles
    assert all("host times" in title for title in titles)


@pytest.mark.parametrize("at_once", [True, False])
def test_the_handler_writes_one_folder_for_each_cycle(tmp_path, at_once):
    handler = profiler.tensorboard_trace_handler(str(tmp_path), worker_name="worker", analyse_flag=at_once)
    schedule = profiler.schedule(wait=1, warmup=1, active=1, repeat=2)
    with profiler.profile(schedule=schedule, on_trace_ready=handler) as recording:
        recording.add_metadata_json("run", '{"seed": 1}')
        for _ in range(8):
            torch.ones(1).npu()
            recording.step()
    pattern = "worker_*_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json"
    if not at_once:
        assert not list(tmp_path.glob(pattern))
        profiler.profiler.analyse(str(tmp_path))
    files = sorted(tmp_path.glob(pattern))
    steps = [[event["name"] for event in spans(file) if event["name"].startswith("ProfilerStep")] for file in files]
    assert steps == [["ProfilerStep#2"], ["ProfilerStep#5"]]
    assert json.loads((files[0].parent.parent / "profiler_metadata.json").read_text())["run"] == {"seed": 1}


def test_a_schedule_takes_active_second_and_repairs_bad_values(capsys):
    schedule = profiler.schedule(-1, 2, 1)
    assert [schedule(step).name for step in range(4)] == ["WARMUP", "RECORD", "RECORD_AND_SAVE", "WARMUP"]
    assert "Invalid parameter wait, reset it to 0." in capsys.readouterr().out


def test_a_failing_handler_is_logged_but_a_gap_is_raised(capsys):
    with profiler.profile(on_trace_ready=lambda recording: recording.key_averages()):
        pass
    assert "has no attribute 'key_averages'" in capsys.readouterr().out
    with pytest.raises(npu_emu.NotEmulatedError):  # noqa: SIM117
        with profiler.profile(on_trace_ready=lambda recording: recording.export_memory_timeline("unused")):
            pass


def test_ranges_nest_and_bad_ones_only_warn():
    assert [mstx.range_push("outer"), mstx.range_push("inner"), mstx.range_pop(), mstx.range_pop()] == [0, 1, 1, 0]
    assert mstx.range_pop() == -1
    assert mstx.mstx_range("twice")(lambda number: 2 * number)(4) == 8
    with pytest.warns(UserWarning, match="Invalid message"):
        assert mstx.range_start("") == 0


def test_torchs_own_profiler_sees_the_operators_and_no_device_time(capfd):
    x = torch.ones(4, device="npu")
    capfd.readouterr()
    with torch.autograd.profiler.profile(use_device="npu") as profile:
        x + x
    adds = [event for event in profile.function_events if event.name == "aten::add"]
    assert adds and not any(event.device_time_total for event in adds)
    assert "Exception raised" not in capfd.readouterr().err
