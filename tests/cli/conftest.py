import json
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from small_models import compiled, dense, floats, pair

from graphkiln.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def error(self):
        """The message of a command that failed as it should."""
        assert (self.status, self.out) == (1, "")
        return self.err[self.err.index("error: ") :]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run a command line in a folder that holds dense.onnx, dense.kiln, pair.kiln and x.npz."""
    monkeypatch.chdir(tmp_path)
    for forces_colour in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(forces_colour, raising=False)
    onnx.save(dense(), "dense.onnx")
    compiled(dense).save("dense.kiln")
    compiled(pair).save("pair.kiln")
    np.savez("x.npz", x=floats(3, 8))

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return Outcome(stop.value.code, *capsys.readouterr())

    return run
