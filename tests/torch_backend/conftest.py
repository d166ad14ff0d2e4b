import pytest
import torch

import graphkiln as gk
from graphkiln.torch_backend import fallbacks


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    fallbacks(clear=True)
    yield
    torch.compiler.reset()


@pytest.fixture
def runs(monkeypatch):
    """The feed and the results of every run."""
    seen, run = [], gk.Executor.run

    def recording(executor, feed):
        seen.append((feed, run(executor, feed)))
        return seen[-1][1]

    monkeypatch.setattr(gk.Executor, "run", recording)
    return seen
