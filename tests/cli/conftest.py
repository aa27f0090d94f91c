import io
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from hlofuse.cli.main import main

MODULES = {
    "affine.hlo": """HloModule affine
ENTRY main {
  x = f32[2,3] parameter(0)
  y = f32[2,3] parameter(1)
  product = f32[2,3] multiply(x, y)
  ROOT sum = f32[2,3] add(product, x)
}
""",
    "chain.hlo": """HloModule chain
ENTRY main {
  x = f32[64,128] parameter(0)
  w = f32[128,96] parameter(1)
  v = f32[96,64] parameter(2)
  first = f32[64,96] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  hidden = f32[64,96] tanh(first)
  ROOT second = f32[64,64] dot(hidden, v), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
""",
    "elided.hlo": """HloModule elided
ENTRY main {
  x = f32[40] parameter(0)
  c = f32[40] constant({...})
  ROOT sum = f32[40] add(x, c)
}
""",
}


@dataclass
class Outcome:
    status: int
    raw: bytes
    err: str

    @property
    def out(self):
        return self.raw.decode()

    @property
    def json(self):
        def refuse(constant):
            raise ValueError(f"{constant} is not JSON")

        return json.loads(self.raw, parse_constant=refuse)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, which holds MODULES."""
    monkeypatch.chdir(tmp_path)
    for name, text in MODULES.items():
        Path(name).write_text(text)
    return tmp_path


@pytest.fixture
def cli(folder, monkeypatch, capsysbinary):
    """Runs a command line in this process, and holds it to an exit status."""

    def run(line, status=0, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as stop:
            main(line.split() if isinstance(line, str) else line)
        out, err = capsysbinary.readouterr()
        outcome = Outcome(stop.value.code or 0, out, err.decode())
        assert outcome.status == status, outcome.err
        return outcome

    return run


@pytest.fixture
def refused(cli):
    """The message of a command line that must end with status 2, and print no result."""

    def run(line, stdin=b""):
        outcome = cli(line, status=2, stdin=stdin)
        assert not outcome.raw and "Traceback" not in outcome.err
        return outcome.err

    return run
