"""One call of a function on the CPU and on the chip, and the comparison of the two."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from operator import attrgetter
from typing import Any, get_args

import torch
from torch.utils import _pytree as pytree

from npu_emu import findings
from npu_emu._activation import use
from npu_emu.core import session as sessions
from npu_emu.errors import NotEmulatedError
from npu_emu.testing._outcome import Cause, Outcome, Verdict, describe

Observed = dict[str, Any]
"""What a call returned and what it left in its arguments, on the CPU, by the names that a report gives them."""


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The parts of a result, by name. torch's pytree does not look into dataclasses, or mappings other than dicts."""
    for path, leaf in pytree.tree_leaves_with_path(value):
        place = name + pytree.keystr(path)
        if is_dataclass(leaf) and not isinstance(leaf, type):
            for each in fields(leaf):
                yield from _leaves(f"{place}.{each.name}", getattr(leaf, each.name))
        elif isinstance(leaf, Mapping):
            yield from _leaves(place, dict(leaf))
        else:
            yield place, leaf


def _on_host(value: Any) -> Any:
    """NumPy's floating-point values become tensors, so that the tolerances apply to them."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if getattr(getattr(value, "dtype", None), "kind", None) in ("f", "c"):
        return torch.tensor(value.copy(), device="cpu")  # the copy has no negative strides, which torch refuses
    return value


def _placed(value: Any, device: str, copies: dict[Any, Any]) -> tuple[Any, torch.Tensor | None]:
    """A copy on the device, and for a dense tensor all of its storage. `.to` would close the gaps in its strides.

    Tensors that share a storage share its copy, which is kept in `copies`.
    """
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).to(device), None
    if not isinstance(value, torch.Tensor):
        return value, None
    plain = value.detach().resolve_conj().resolve_neg()
    if value.layout != torch.strided or value.is_quantized:
        return plain.to(device, copy=True).requires_grad_(value.requires_grad), None
    if (original := plain.untyped_storage()) not in copies:
        copies[original] = plain.new_empty(0).set_(original).to(device, copy=True).untyped_storage()
    storage = plain.new_empty(0, device=device).set_(copies[original])
    view = storage.as_strided(plain.shape, plain.stride(), plain.storage_offset())
    return view.detach().requires_grad_(value.requires_grad), storage


def _chip_saturates() -> bool:
    session = sessions.current()
    return session.settings.chip_numerics and session.settings.saturates(session.profile)


@dataclass(frozen=True)
class Reference:
    """What a call's results are held against: the CPU's, or those of a chip, with its findings."""

    observed: Observed
    name: str = "cpu"
    found: Sequence[findings.Finding] = ()
    saturates: bool = False


def _has_non_finite(observed: Observed) -> bool:
    dense = (each for each in observed.values() if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return any(not each.double().isfinite().all() for each in dense if each.is_floating_point())


def _judge_error(error: Exception, found: Sequence[findings.Finding]) -> tuple[Verdict, str]:
    detail = f"{type(error).__name__}: {findings.unstamped(str(error))}"
    if isinstance(error, NotEmulatedError):
        return "gap", detail
    is_refusal = any(each.kind in ("error", "memory") and each.message in detail for each in found)
    return "refused" if is_refusal else "crashed", detail


def _own_rules(found: Sequence[findings.Finding], others: Sequence[findings.Finding]) -> list[findings.Finding]:
    """The `numerics` findings of one side that the other side lacks."""
    site = attrgetter("op", "condition", "message", "file", "line", "library_file", "library_line")
    shared = set(map(site, others))
    return [each for each in found if each.kind == "numerics" and site(each) not in shared]


def _rules_behind(soc: str, observed: Observed, found: Sequence[findings.Finding], reference: Reference) -> list[Cause]:
    rules = [Cause.of(soc, each) for each in _own_rules(found, reference.found)]
    rules += [Cause.of(reference.name, each) for each in _own_rules(reference.found, found)]
    if not rules and _chip_saturates() != reference.saturates:
        # Saturating an inf that an argument brought leaves no finding, or every attention mask would.
        chip, others = (reference.name, observed) if reference.saturates else (soc, reference.observed)
        if _has_non_finite(others):
            return [Cause(chip, "saturation", "This chip saturates an inf or a nan wherever it computes with one.")]
    return rules


@contextmanager
def refusals_raised() -> Iterator[None]:
    """Under `npu-emu check` a refused call would give the host's result, and so seem to agree."""
    sessions.start()  # a start would set `keep_going` anew
    before, findings.keep_going = findings.keep_going, False
    try:
        yield
    finally:
        findings.keep_going = before


@contextmanager
def provoking(kinds: Collection[str] = get_args(findings.Kind)) -> Iterator[None]:
    """Findings of these kinds are a test's own doing, and stay out of the report of `npu-emu check` or pytest."""
    before, findings.provoked = findings.provoked, findings.provoked | frozenset(kinds)
    try:
        yield
    finally:
        findings.provoked = before


@dataclass(frozen=True)
class Trial:
    function: Callable[..., Any]
    rtol: float | None
    atol: float | None
    blames_rounding: bool = True
    """False where the tolerances already allow for the chip's everyday rounding."""

    def observe(self, inputs: tuple[Any, ...], device: str) -> Observed:
        leaves, structure = pytree.tree_flatten_with_path(inputs)
        copies: dict[Any, Any] = {}
        placed = [_placed(leaf, device, copies) for _, leaf in leaves]
        result = self.function(*pytree.tree_unflatten([value for value, _ in placed], structure))
        observed = dict(_leaves("result", result))
        for (path, _), (_, storage) in zip(leaves, placed, strict=True):
            if storage is not None:
                observed[f"storage of arguments{pytree.keystr(path)} afterwards"] = storage
        return {name: _on_host(value) for name, value in observed.items()}

    def reference(self, soc: str, inputs: tuple[Any, ...]) -> Reference:
        """The results of the CPU, or of a chip to which it switches."""
        if soc == "cpu":
            return Reference(self.observe(inputs, "cpu"))
        with use(soc), refusals_raised(), provoking(), findings.record() as found:
            return Reference(self.observe(inputs, "npu"), soc, found, _chip_saturates())

    def on_chip(self, soc: str, inputs: tuple[Any, ...], expected: Observed | Reference) -> Outcome:
        reference = expected if isinstance(expected, Reference) else Reference(expected)
        causes: list[Cause] = []
        with refusals_raised(), findings.record() as found:
            try:
                observed = self.observe(inputs, "npu")
            except Exception as error:
                verdict, detail = _judge_error(error, found)
            else:
                if detail := self._difference(observed, reference):
                    suspects = [each for each in found if self.blames_rounding or not findings.is_rounding(each)]
                    causes = _rules_behind(soc, observed, suspects, reference)
                verdict = "numerics" if causes else "differs" if detail else "agrees"
        return Outcome(soc=soc, inputs=inputs, verdict=verdict, detail=detail, findings=found, causes=causes)

    def _difference(self, observed: Observed, reference: Reference) -> str:
        expected, ours = reference.observed, "npu" if reference.name == "cpu" else "this chip"
        if observed.keys() != expected.keys():
            return f"{reference.name}: {', '.join(expected)}\n{ours}: {', '.join(observed)}"
        for name, wanted in expected.items():
            if why := self._mismatch(observed[name], wanted):
                return f"{name}: {why}\n  {reference.name}: {describe(wanted)}\n  {ours}: {describe(observed[name])}"
        return ""

    def _mismatch(self, got: Any, wanted: Any) -> str | None:
        if not isinstance(wanted, torch.Tensor | float | complex):
            return None if type(got) is type(wanted) and _equal(got, wanted) else "not equal"
        if type(got) is not type(wanted):
            return "of another type"
        # A Python number has lost its dtype, and most likely came from float32.
        got, wanted = (torch.as_tensor(each, device="cpu") for each in (got, wanted))
        inexact = wanted.is_floating_point() or wanted.is_complex()
        rtol, atol = (self.rtol, self.atol) if inexact else (0, 0)
        try:
            torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            return " ".join(str(error).split())
        return None


def _equal(got: Any, wanted: Any) -> bool:
    is_opaque = type(wanted).__eq__ is object.__eq__ and type(wanted).__repr__ is object.__repr__
    if is_opaque and got is not wanted:
        raise TypeError(
            f"The function returned a {type(wanted).__name__}, which cannot be compared. "
            "Return tensors and numbers, or lists, dicts and dataclasses of them."
        )
    if hasattr(wanted, "shape"):  # a NumPy array answers element by element, and would broadcast
        return got.shape == wanted.shape and bool((got == wanted).all())
    return bool(got == wanted)
