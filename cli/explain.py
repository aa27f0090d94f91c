"""`hlofuse explain`."""

from __future__ import annotations

from ..service import front
from ..service.explain import explain, report
from .console import print_json, print_result
from .flags import JsonFlag, Request


def explain_command(request: Request, as_json: JsonFlag = False) -> None:
    """Say what was fused, what was not, and why.

    Shows each fusion's emitter, config and cost, and the reason for each cut edge. Generates no code.
    """
    plan = front.plan(request.read_module(), request.target, **request.options)
    if as_json:
        print_json(report(plan))
    else:
        print_result(explain(plan))
