"""What an operator's constraints are written with."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from npu_emu.api import Call, ErrorCode, NotEmulatedError, Profile, ProfileError, acl_error, error_suffix
from npu_emu_plugins._dtypes import cann_name

from . import _facts

_EZ1001 = "AclNN_Parameter_Error(EZ1001)"
_PARAMETER_NULL, _PARAMETER_INVALID, _TILING_FAILED = 161001, 161002, 561002


@dataclass
class Contract:
    """One call under examination. `c["input"]` is the argument of that name, with its tensors on the npu."""

    call: Call
    profile: Profile
    kernel: str
    """The aclnn kernel that errors name. Constraints may change it."""
    breach: Exception | None = None
    """The first error that was only noted, because the operator is not documented for the chip."""

    def __getitem__(self, name: str) -> Any:
        return self.call[name]

    def first(self, *spellings: str) -> Any:
        """The argument under whichever of these names the operator has for it, or `None`."""
        return next((self[name] for name in spellings if name in self.call.arguments), None)

    def fact(self, name: str, default: str = "") -> str:
        """The value of one of this operator's facts on this chip."""
        found = self.profile.fused_fact(self.call.op.name, name)
        return found.value if found else default

    def has(self, fact: str) -> bool:
        """A fact of `yes` or `no`. Without a row it is `no`."""
        if (value := self.fact(fact, "no")) not in ("yes", "no"):
            raise self._malformed(fact, "yes or no")
        return value == "yes"

    def number(self, fact: str) -> int | None:
        """A fact such as a limit, if the chip has it."""
        if not (value := self.fact(fact)):
            return None
        if not value.isdecimal():
            raise self._malformed(fact, "a whole number")
        return int(value)

    def choices(self, fact: str, default: str = "") -> list[str]:
        """A fact that lists values between commas."""
        return self.fact(fact, default).replace(",", " ").split()

    def within(self, fact: str, *sizes: int) -> bool:
        """Whether no size exceeds a limit. A chip without the fact has no limit."""
        limit = self.number(fact)
        return limit is None or max(sizes) <= limit

    def among(self, fact: str, value: object) -> bool:
        """Whether a fact lists the value. A chip without the fact takes any."""
        listed = self.choices(fact)
        return not listed or str(value) in listed

    def _malformed(self, fact: str, wanted: str) -> ProfileError:
        found = f"the fact {fact!r} of {self.call.op.name} must be {wanted}, but is {self.fact(fact)!r}"
        return ProfileError(f"{self.profile.file}: key 'fused_tables': {found}.")

    def check(self, holds: object, message: str, code: ErrorCode | None = ErrorCode.PARAM) -> None:
        """One of op-plugin's own checks, with its text."""
        if not holds:
            self.call.refuse(RuntimeError(message + (error_suffix("OPS", code) if code else "")))

    def require(self, holds: object, detail: str) -> bool:
        """A documented condition that CANN tests among its argument checks.

        Where the operator is not documented for the chip, a breach is only noted, and the result is False.
        """
        if not holds:
            self._breached(_PARAMETER_INVALID, _EZ1001, detail)
        return bool(holds)

    def tiling(self, holds: object, detail: str) -> bool:
        """As `require`, for a condition that CANN tests later, when it plans the work. The error has another code."""
        if not holds:
            self._breached(_TILING_FAILED, "EZ9999", detail)
        return bool(holds)

    def _breached(self, status: int, prefix: str, detail: str) -> None:
        error = acl_error(f"call {self.kernel} failed", status, f"{prefix}: {detail}")
        if _facts.is_documented(self.profile, self.call.op):
            self.call.refuse(error)
        self.breach = self.breach or error
        self.doubt(False, detail)

    def doubt(self, holds: object, detail: str) -> None:
        """A condition with weak evidence: the call runs, and leaves an `unverified` finding."""
        if not holds:
            self.call.note("unverified", f"{self.kernel} may refuse this call on {self.profile.name}: {detail}")

    def emulated(self, holds: object, what: str) -> None:
        """Raise `NotEmulatedError` for an argument that the kernel cannot honour."""
        if not holds:
            message = f"{what} of torch_npu.{self.call.op.schema.name.removeprefix('npu::')} is not emulated."
            self.call.note("gap", message)
            raise NotEmulatedError(message)

    def unsupported(self, unused: object, detail: str, what: str) -> None:
        """For an argument that neither the documented chips nor the emulator can honour."""
        self.require(unused, detail)
        self.emulated(unused, what)

    def dtype(self, tensor: torch.Tensor | None, parameter: str, allowed: Collection[torch.dtype]) -> None:
        """CANN's dtype check of a tensor that it calls `parameter`."""
        if tensor is not None and tensor.dtype not in allowed:
            self.require(False, _dtype_complaint(tensor.dtype, parameter, allowed))

    def tensors_given(self, optional: Collection[str]) -> None:
        """torch lets `None` stand for any tensor, but CANN does not."""
        for each in self.call.op.schema.arguments:
            if self[each.name] is None and isinstance(each.type, torch.TensorType) and each.name not in optional:
                detail = f"{_EZ1001}: Expected a proper Tensor but got null for argument {each.name}."
                self.call.refuse(acl_error(f"call {self.kernel} failed", _PARAMETER_NULL, detail))

    def listed_dtypes(self) -> None:
        """Check each argument that has a `dtypes:` fact. This follows the constraints, which may call it sooner."""
        for argument, tensor in self.call.tensors():
            if (listed := _facts.dtypes(self.profile, self.call.op, argument)) and tensor.dtype not in listed.dtypes:
                complain = self.require if listed.binding else self.doubt
                complain(False, _dtype_complaint(tensor.dtype, listed.parameter, listed.dtypes))


def unlisted_dtype(parameter: str, found: object, allowed: Iterable[object]) -> str:
    """CANN's complaint, given its names of the dtypes."""
    listed = "".join(f"{each}," for each in allowed)
    return f"Tensor {parameter} not implemented for {found}, should be in dtype support list [{listed}]."


def _dtype_complaint(dtype: torch.dtype, parameter: str, allowed: Collection[torch.dtype]) -> str:
    return unlisted_dtype(parameter, cann_name(dtype) or dtype, (cann_name(each) or each for each in allowed))


@dataclass(frozen=True)
class Constraints:
    judge: Callable[[Contract], None]
    kernel: str
    source: str
    advice: str | None
    optional: Collection[str]


CONSTRAINTS: dict[str, Constraints] = {}
_Judge = TypeVar("_Judge", bound=Callable[[Contract], None])


def constraints(
    *overloads: str, kernel: str, source: str, advice: str | None = None, optional: Collection[str] = ()
) -> Callable[[_Judge], _Judge]:
    """Register what overloads such as `npu_rms_norm` refuse. The docstring is the summary in `npu-emu explain`.

    `optional` names tensors that may be `None` although the schema does not say so.
    """

    def register(judge: _Judge) -> _Judge:
        CONSTRAINTS.update({f"npu::{name}": Constraints(judge, kernel, source, advice, optional) for name in overloads})
        return judge

    return register
