"""Pins the fusion plan of a few modules, and the text that is emitted for GPUs."""

from pathlib import Path

import pytest

import hlofuse
from hlofuse.hlo.reference.tolerance import mismatch
from hlofuse.service.explain import report
from hlofuse.service.front import plan
from hlofuse.service.gpu_build import kernel_job
from support.dots import arguments
from support.gpu_on_host import run_elemental, run_triton

CASES = sorted(Path(__file__).parent.glob("*.hlo"))


def describe(planned):
    """Without costs and configs, which tuning changes."""
    for fusion in report(planned)["fusions"]:
        yield f"{fusion['name']} = {fusion['shape']}: {fusion['emitter']}, {fusion['template']}"
        yield "  " + " ".join(op["opcode"] for op in fusion["ops"])
    if planned.platform.is_gpu:
        for built in dict.fromkeys(planned.built.values()):
            for symbol in built.kernels:
                yield f"\n{kernel_job(symbol, built, planned.platform).text.rstrip()}"


def run(planned, given):
    if any(built.template.emitter == "triton" for built in planned.built.values()):
        return run_triton(planned, *given)
    return run_elemental(planned, *given)


@pytest.mark.parametrize("target", ["cpu:avx2", "cuda:sm_90", "rocm:gfx942"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_golden(case, target, golden):
    text = case.read_text()
    planned, given = plan(text, target, threads=1), arguments(text)
    # First, so that an update cannot bless a wrong answer.
    assert mismatch(run(planned, given), hlofuse.evaluate(text, *given)) is None
    golden(case.with_suffix(f".{target.partition(':')[2]}.txt"), "\n".join(describe(planned)) + "\n")
