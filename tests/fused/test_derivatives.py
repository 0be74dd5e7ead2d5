"""What torch_npu can differentiate is right under every transform, and what it cannot never comes out as zeros."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch.utils.checkpoint import checkpoint

import npu_emu

pytestmark = pytest.mark.filterwarnings("ignore:.*(performance drop|autograd kernel was not registered)")


def norm(x):
    return torch_npu.npu_rms_norm(x, torch.ones(8, device=x.device), 1e-6)[0]


def plain_norm(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def attention(x):
    return torch_npu.npu_fusion_attention(*[x.view(1, 1, 2, 8)] * 3, 1, "BNSD")[0]


def narrow_values(x):
    return F.scaled_dot_product_attention(*[x.view(1, 1, 2, 8)] * 2, x.view(1, 1, 2, 8)[..., :4])


def without_derivative(x):
    return torch_npu.npu_gelu_mul(x)


class OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch_npu.npu_gelu(x)

    @staticmethod
    def backward(ctx, gradient):
        return torch.ops.npu.npu_gelu_backward(gradient, *ctx.saved_tensors)


def penalty(function, x):
    """The first gradient does not depend on the result, so only the saved arguments lead back to `x`."""
    x.requires_grad_()
    (gradient,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    (gradient.square().sum() + x.sum()).backward()


def hessian(function, x):
    torch.autograd.functional.hessian(lambda x: function(x).square().sum(), x)


def assert_gap(ask, function, condition):
    with npu_emu.record() as findings, pytest.raises(npu_emu.NotEmulatedError, match="torch_npu has no"):
        ask(function, torch.randn(2, 8).npu())
    assert [each.condition for each in findings if each.kind == "gap"] == [condition]


@pytest.mark.parametrize("ask", [penalty, hessian])
@pytest.mark.parametrize(
    ("function", "condition"),
    [
        *((each, "second_derivative") for each in (norm, attention, narrow_values)),
        *((each, "no_derivative") for each in (without_derivative, OwnBackward.apply)),
    ],
)
def test_a_second_derivative_raises(ask, function, condition):
    assert_gap(ask, function, condition)


@pytest.mark.parametrize("function", [norm, attention, without_derivative])
@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.hessian])
def test_forward_mode_raises(transform, function):
    assert_gap(lambda function, x: transform(lambda x: function(x).sum())(x), function, "forward_mode")


def test_reverse_over_reverse_raises():
    assert_gap(lambda function, x: torch.func.jacrev(torch.func.jacrev(function))(x), norm, "second_derivative")


def test_a_tangent_of_the_incoming_gradient_raises():
    def push(function, x):
        torch.func.jvp(torch.func.vjp(function, x)[1], (x,), (x,))

    assert_gap(push, norm, "forward_mode")


@pytest.mark.parametrize(
    "jacobian",
    [
        lambda function, x: torch.func.jacrev(function)(x),
        lambda function, x: torch.autograd.functional.jacobian(function, x, vectorize=True),
        lambda function, x: torch.autograd.functional.jacobian(function, x, create_graph=True),
        lambda function, x: torch.vmap(torch.func.grad(lambda row: function(row).cos().sum()))(x),
        lambda function, x: torch.func.grad(lambda x: torch.vmap(function)(x).cos().sum())(x),
        lambda function, x: torch.autograd.functional.jacobian(
            lambda x: checkpoint(function, x, use_reentrant=False), x
        ),
    ],
)
def test_first_derivatives_are_the_formula_s(jacobian):
    x = torch.randn(2, 8)
    with npu_emu.record() as findings:
        found = jacobian(norm, x.npu())
    torch.testing.assert_close(found.cpu(), jacobian(plain_norm, x))
    assert not findings


def test_a_second_derivative_may_pass_by_a_fused_operator():
    """Only what comes after the operator is differentiated twice."""

    def gradient(function, x):
        weight = torch.ones_like(x).requires_grad_()
        (first,) = torch.autograd.grad((function(x.requires_grad_()) * weight).sin().sum(), weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    x = torch.randn(2, 8)
    torch.testing.assert_close(gradient(norm, x.npu()).cpu(), gradient(plain_norm, x))


def rotated_in_place(x):
    query = x.half()
    torch_npu._npu_rotary_embedding(torch.zeros(2).int().npu(), query, query.clone(), 16, query.detach().clone(), True)
    return query


@pytest.mark.parametrize("function", [without_derivative, rotated_in_place])
def test_backward_through_an_operator_without_a_derivative_leaves_a_finding(function):
    with npu_emu.record() as findings:
        y = function(torch.randn(2, 16, device="npu", requires_grad=True))
        assert not findings
        y.sum().backward()
    assert [(each.kind, each.condition) for each in findings] == [("numerics", "no_derivative")]


def test_an_argument_without_a_derivative_cannot_require_one():
    logits, labels = torch.randn(2, 4).npu(), torch.rand(2, 4, device="npu", requires_grad=True)
    with pytest.raises(RuntimeError, match="not differentiable with respect to argument 'labels'"):
        torch_npu.npu_softmax_cross_entropy_with_logits(logits, labels)
    with torch.no_grad():
        torch_npu.npu_softmax_cross_entropy_with_logits(logits, labels)


def test_a_result_that_backward_does_not_read_may_be_changed_in_place():
    x = torch.randn(2, 8, requires_grad=True)
    on_npu = x.detach().npu().requires_grad_()
    norm(on_npu).mul_(torch.arange(8, device="npu")).sum().backward()
    plain_norm(x).mul(torch.arange(8)).sum().backward()
    torch.testing.assert_close(on_npu.grad.cpu(), x.grad)


def test_dropout_keeps_only_its_mask_for_backward():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.dtype) or each, lambda each: each):
        torch_npu._npu_dropout(torch.ones(64, device="npu", requires_grad=True), 0.5)
    assert saved == [torch.uint8]
