"""Kernels take eight dimensions; views, creation and plain transfers take any number."""

import pytest
import torch

import npu_emu
from support import CHIPS, kinds


def cube(rank, device="npu"):
    return torch.arange(2.0**rank, device=device).view([2] * rank)


def reverse(tensor):
    return tensor.permute(*reversed(range(tensor.dim())))


@pytest.fixture(autouse=True, scope="module", params=CHIPS)
def fresh_chip(request):
    """These tests change no state, so they share each start of a chip."""
    with npu_emu.use(request.param):
        yield


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (lambda x: reverse(x).reshape(16, -1), "aclnnInplaceCopy"),
        (lambda x: reverse(x).contiguous(), "aclnnInplaceCopy"),
        (lambda x: reverse(x).cpu(), "aclnnInplaceCopy"),
        (lambda x: x.clone(), "aclnnInplaceCopy"),
        (lambda x: x.half(), "aclnnInplaceCopy"),
        (lambda x: reverse(torch.empty_like(x)).copy_(x.cpu()), "aclnnInplaceCopy"),
        (lambda x: x + x, "aclnnAdd"),
        (lambda x: x + 1, "aclnnAdds"),
        (lambda x: x.abs(), "aclnnAbs"),
        (lambda x: torch.ones_like(x), "aclnnInplaceOne"),
        (lambda x: x.sum(0), "aclnnReduceSum"),
        (lambda x: torch.cat([x, x]), "aclnnCat"),
    ],
)
def test_a_kernel_takes_eight_dimensions_and_no_more(function, kernel):
    assert torch.equal(function(cube(8)).cpu(), function(cube(8, "cpu")))
    error = rf"(?s)call {kernel} failed.*161002.*ERR00100.*EZ1001.*tensor cannot be larger than 8 dimensions\."
    for rank in (9, 10):
        with pytest.raises(RuntimeError, match=error):
            function(cube(rank))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x,
        lambda x: x.contiguous(),
        lambda x: x.reshape(32, 32) + 1,
        lambda x: reverse(reverse(x)),
        lambda x: x[None, 1].expand(1, *[2] * 9),
        lambda x: reverse(x)[0, 1].contiguous(),
        lambda x: x.cpu().to(x.device, torch.float16),
        lambda x: torch.zeros(x.shape, device=x.device),
        lambda x: torch.full(x.shape, 3, device=x.device),
    ],
)
def test_views_creation_and_contiguous_transfers_take_any_rank(function):
    with npu_emu.record() as findings:
        assert torch.equal(function(cube(10)).cpu(), function(cube(10, "cpu")))
    assert "error" not in kinds(findings)


def test_a_kernel_with_no_known_limit_runs_unverified():
    with npu_emu.record() as findings:
        result = torch.nn.functional.silu(cube(9)).cpu()
    assert torch.equal(result, torch.nn.functional.silu(cube(9, "cpu")))
    assert set(kinds(findings)) == {"unverified"}
    assert sum("may refuse 9 dimensions" in finding.message for finding in findings) == 1


def test_the_limit_comes_from_the_profile(tmp_path):
    profile = tmp_path / "flat.yaml"
    profile.write_text(f"extends: {npu_emu.current_soc().name}\nmax_rank: 3\n")
    with npu_emu.use(profile):
        assert cube(3).abs().sum().item() == 28
        with pytest.raises(RuntimeError, match="cannot be larger than 3 dimensions"):
            cube(4).abs()


@pytest.mark.parametrize("function", [torch.nn.functional.gelu, torch.nn.functional.hardswish])
def test_a_limit_that_only_a_document_gives_does_not_refuse(function):
    x = torch.full([1] * 9, 20.0)
    with npu_emu.use("ascend950"), npu_emu.record() as found:
        assert function(x.npu()).item() == 20
    assert [(each.kind, each.condition) for each in found] == [("unverified", "rank")]
