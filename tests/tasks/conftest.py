import sys
from textwrap import dedent

import pytest

from kernelhone.tasks.load import Task


@pytest.fixture
def task_of(tmp_path, monkeypatch):
    """A task from the body of its `forward`, its inputs and whatever else it needs."""
    monkeypatch.setattr("sys.path", list(sys.path))

    def task_of(forward, inputs="torch.randn(rows, columns)", init="pass", sizes="rows, columns = 16, 64"):
        path = tmp_path / "task.py"
        path.write_text(
            dedent(f"""
                import torch
                from torch import nn
                {sizes}
                class Model(nn.Module):
                    def __init__(self):
                        super().__init__()
                        {init}
                    def forward(self, x, y=None):
                        return {forward}
                def get_inputs():
                    return [{inputs}]
            """)
        )
        return Task(path)

    return task_of
