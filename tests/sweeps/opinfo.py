"""Runs torch's OpInfo database on the npu and on the CPU, and prints a verdict for each operator as a JSON line.

    python tests/sweeps/opinfo.py float16 [--gradients] [--first N] [NAME ...]

It is a program of its own so that the test which starts it outlives a crash.
"""

import argparse
import itertools
import json
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import npu_emu
from sweeps.rounding import compare, copy_to, host_numerics, sums_in_float32

SAMPLES = 5
WORST_FIRST = ["gap", "wrong", "refused", "right", "untested"]

# Their results are uninitialised, so only shapes and dtypes are compared. So are those of random operators.
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
UNINITIALISED |= {"resize_", "resize_as_"}

# torch wants these arguments on the CPU whatever the device.
HOST_ARGUMENTS = {"tensor_split": 1}


def run(op, sample, device, gradients):
    arguments, keywords = copy_to(device, ([sample.input, *sample.args], sample.kwargs))
    if op.name in HOST_ARGUMENTS:
        position = HOST_ARGUMENTS[op.name]
        arguments[position] = copy_to("cpu", sample.args[position - 1])
    if op.is_factory_function and "device" not in keywords:
        keywords["device"] = device
    result = op(*arguments, **keywords)
    if not gradients:
        return result
    outputs, inputs = (
        [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        for tree in (sample.output_process_fn_grad(result), (arguments, keywords))
    )
    weights = [torch.linspace(-1, 2, each.numel()).view(each.shape).to(each.dtype).to(each.device) for each in outputs]
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True)


def widen(value):
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def would_saturate(results):
    dense = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor) and each.layout == torch.strided]
    floats = [each for each in dense if each.is_floating_point()]
    return npu_emu.current_soc().overflow == "saturate" and not all(each.isfinite().all() for each in floats)


def judge_sample(op, sample, gradients):
    before = torch.manual_seed(1).get_state()
    try:
        expected = run(op, sample, "cpu", gradients)
        if sums_in_float32(op.full_name, expected):
            wide = run(op, sample.transform(widen), "cpu", gradients)
            if not isinstance(wide, tuple):
                expected = wide.to(expected.dtype)
            elif wide[1].numel() or "layer" in op.name:  # a norm's statistics stay in float32, if it has any
                expected = wide[0].to(expected[0].dtype), *wide[1:]
    except Exception:
        return "untested", ""
    # Some operators are wrapped so that they put the generator back, and a second run would not show them up.
    random = not torch.equal(before, torch.get_rng_state()) or (
        any(
            word in op.name
            for word in ("dropout", "rand", "normal", "bernoulli", "multinomial", "rrelu", "lowrank", "fractional")
        )
        or sample.kwargs.get("dropout_p")
        or op.name in ("uniform", "cauchy", "exponential", "geometric", "nn.functional.multi_head_attention_forward")
    )
    values = not random and op.name not in UNINITIALISED
    with npu_emu.record() as findings:
        try:
            actual = run(op, sample, "npu", gradients)
            if any((finding.kind, finding.weight) == ("numerics", "usual") for finding in findings) or would_saturate(
                expected
            ):
                with host_numerics():  # the chip is meant to change a value, so the value is checked without that
                    actual = run(op, sample, "npu", gradients)
            compare(actual, expected, op.name, values=values)
        except Exception as error:
            kinds = {finding.kind for finding in findings}
            verdict = "gap" if "gap" in kinds else "refused" if "error" in kinds else "wrong"
            lines = [line for line in str(error).splitlines() if line and not line.startswith("[ERROR]")]
            return verdict, f"{type(error).__name__}: {' '.join(lines)}"[:400]
    return "right", ""


def judge(op, dtype, gradients):
    supported = op.supported_backward_dtypes("cpu") if gradients else op.supported_dtypes("cpu")
    if dtype not in supported or (gradients and not op.supports_autograd):
        return "untested", ""
    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=gradients), 8 * SAMPLES))
    spread = samples[:: -(-len(samples) // SAMPLES) or 1]
    verdicts = [judge_sample(op, sample, gradients) for sample in spread]
    return min(verdicts, key=lambda each: WORST_FIRST.index(each[0]), default=("untested", ""))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("dtype")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    for index, op in list(enumerate(op_db))[options.first :]:
        if not options.names or op.name in options.names:
            line = {"index": index, "op": op.full_name, "verdict": "crash", "detail": ""}
            print(json.dumps(line), flush=True)  # stands unless the next line replaces it
            line["verdict"], line["detail"] = judge(op, getattr(torch, options.dtype), options.gradients)
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
