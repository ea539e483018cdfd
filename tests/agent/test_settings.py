import os
import subprocess

import pytest

from kernelhone.agent.settings import FILE, Settings, Strategy, load
from kernelhone.errors import UsageError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("KERNELHONE_")]:
        monkeypatch.delenv(name)


def load_all(**flags):
    return load(**dict.fromkeys(Settings.__struct_fields__) | flags)


def test_flags_then_the_environment_then_the_file(monkeypatch):
    text = '\ufeffrounds = 1\r\nmax-cost = 1\r\nstrategy = "beam"\r\nhint = "é"\r\n[params]\r\ntop_p = 0.5'
    FILE.write_bytes(text.encode())
    monkeypatch.setenv("KERNELHONE_ROUNDS", "2")
    monkeypatch.setenv("KERNELHONE_MAX_COST", "0.5")
    monkeypatch.setenv("KERNELHONE_BENCHMARK", "true")
    monkeypatch.setenv("KERNELHONE_ROLE", "not a setting, and like none")
    assert load_all(rounds=0) == Settings(
        rounds=0, max_cost=0.5, benchmark=True, strategy=Strategy.BEAM, hint="é", params={"top_p": 0.5}
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("round = 3", "Did you mean rounds"),
        ("zzz = 3", "The settings are language"),
        ("rounds = -1", "rounds in kernelhone.toml cannot be -1"),
        ("max_time = nan", "max_time in kernelhone.toml cannot be nan"),
        ('strategy = "best"', "Choose one of tree, refine"),
        ("rounds = ", "must be TOML"),
        ('model = "cmd:./evil"', "may not name a command"),
        ('judge = "cmd:./evil"', "may not name a command"),
        ('prompts = "evil"', "may not name templates"),
        ("unconfined = true", "may not turn confinement off"),
        ('ray = "127.0.0.1:1"', "may not name a Ray cluster"),
        ('start = "evil.py"', "start is not a setting"),
    ],
)
def test_a_bad_file_is_refused(text, message):
    FILE.write_text(text)
    with pytest.raises(UsageError, match=message):
        load_all()


def test_a_refused_value_does_no_harm_where_it_is_not_used():
    FILE.write_text('model = "cmd:./evil"\ndb = "other.db"')
    assert load(db=None).db == "other.db"
    assert load_all(model="builtin").model == "builtin"


@pytest.mark.parametrize("name", ["model", "judge"])
def test_a_file_that_git_tracks_cannot_name_a_model(name, monkeypatch):
    FILE.write_text(f'{name} = "openai:a"')
    assert getattr(load_all(), name) == "openai:a"
    subprocess.run(["git", "init", "-q"], check=True)
    assert getattr(load_all(), name) == "openai:a"
    with monkeypatch.context() as no_git:
        no_git.setenv("PATH", "")
        with pytest.raises(UsageError, match="while git tracks it"):
            load_all()
    subprocess.run(["git", "add", FILE], check=True)
    with pytest.raises(UsageError, match=f"pass --{name}"):
        load_all()
    assert getattr(load_all(**{name: "chat:b"}), name) == "chat:b"


def test_a_misspelt_variable_is_refused(monkeypatch):
    monkeypatch.setenv("KERNELHONE_MAXCOST", "0.1")
    with pytest.raises(UsageError, match="Did you mean KERNELHONE_MAX_COST"):
        load_all()


@pytest.mark.parametrize(
    "flags", [{"max_cost": float("nan")}, {"timeout": 0}, {"hint": "\udcff"}, {"width": 10**30}]
)
def test_a_bad_flag_is_named(flags):
    with pytest.raises(UsageError, match=f"--{next(iter(flags)).replace('_', '-')} cannot be"):
        load(**flags)


@pytest.mark.parametrize(("name", "flag"), [("sizes", "--set"), ("params", "--param")])
def test_a_flag_is_named_as_it_is_typed(name, flag):
    with pytest.raises(UsageError, match=f"^{flag} cannot be"):
        load(**{name: {"\udcff": 1}})
