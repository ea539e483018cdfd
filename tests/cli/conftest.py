import sys

import pytest

from kernelhone.cli import main


@pytest.fixture
def cli(monkeypatch, capsys):
    def call(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["kernelhone", *map(str, words)])
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        assert exit.value.code == status, printed
        return printed

    return call
