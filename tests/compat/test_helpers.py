"""Combined tensors, dumps from a graph, and the layers of `torch_npu.contrib`."""

import pytest
import torch
import torch_npu
from torch_npu.contrib.module import DropoutWithByteMask, NpuDropPath
from torch_npu.utils import get_part_combined_tensor, is_combined_tensor_valid, npu_combine_tensors


def test_combined_tensors_share_one_buffer():
    parts = [torch.nn.Parameter(torch.ones(2, 2).npu()), torch.arange(3.0).npu()]
    buffer = npu_combine_tensors(parts)
    assert is_combined_tensor_valid(buffer, parts) and not is_combined_tensor_valid(buffer, [parts[1].clone()])
    buffer.mul_(2)
    assert get_part_combined_tensor(buffer, 3, 3).tolist() == [2, 0, 2]
    del buffer
    assert [each.tolist() for each in parts] == [[[2, 2], [2, 2]], [0, 2, 4]]
    assert torch_npu.get_storage_size(parts[1]) == 3
    with pytest.raises(RuntimeError, match="Offsets overflow"):
        torch_npu.npu_change_data_ptr(parts[1], parts[0], 2)


def test_a_graph_prints_and_saves_at_each_replay(tmp_path, capsys):
    graph, x = torch.npu.NPUGraph(), torch.zeros(2).npu()
    with torch.npu.graph(graph):
        torch_npu.print_npugraph_tensor(x.add_(1), tensor_name="x")
        torch_npu.save_npugraph_tensor.tensor_list([x, -x], save_path=str(tmp_path / "pair"))
    assert not list(tmp_path.iterdir())
    graph.replay(), graph.replay()
    lines = [f"x=tensor([{n}., {n}.]), shape=(2,), dtype=torch.float32" for n in (1, 2)]
    assert capsys.readouterr().out.splitlines() == lines
    assert [each.tolist() for each in torch.load(tmp_path / "pair_device_0_0.pt")] == [[2, 2], [-2, -2]]


def test_drop_path_begins_with_the_second_pass():
    layer, x = NpuDropPath(0.5), torch.ones(64, 3).npu()
    NpuDropPath.enable_droppath_ensemble(layer)
    assert layer(x) is x
    assert layer(x).cpu().unique(dim=0).tolist() == [[0] * 3, [2] * 3]


@pytest.mark.parametrize("kind", [DropoutWithByteMask, torch.nn.DropoutWithByteMask], ids=["contrib", "torch.nn"])
def test_dropout_with_a_byte_mask_only_drops_in_training(kind):
    layer, x = kind(0.5), torch.ones(64).npu()
    assert set(layer(x).tolist()) == {0, 2} and torch.equal(layer.eval()(x), x)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"split": 1}, "Invalid optimize_options param key: 'split'"),
        (
            {"dcci_disable_on_kernel": ["a", 1]},
            r"optimize_options\['dcci_disable_on_kernel'\]\[1\] must be str, got int",
        ),
        ({"aggressive_opt_strategies": {"all": 1}}, "Invalid sub_key 'all'"),
    ],
)
def test_super_kernel_options_are_checked(options, text):
    with pytest.raises(RuntimeError, match=text):
        torch.npu.NPUGraph().super_kernel_optimize(options)
