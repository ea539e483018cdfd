import pytest

from kernelhone.agent.providers import Exhausted, connect, replay
from kernelhone.errors import UsageError
from kernelhone.records.exchange import Prompt, Role, Usage

LABEL = '{"label": "Scripted for a test.", "model": "m", "task": "softmax", "language": "cuda"}\n'
LINES = '{"role": "coder", "text": "a"}\n{"role": "judge", "text": "b"}\n{"role": "coder", "text": "c"}\n'
CODER, JUDGE = Prompt(Role.CODER, "", ""), Prompt(Role.JUDGE, "", "")


@pytest.mark.parametrize("shipped", [False, True])
def test_each_role_gets_its_replies_in_order(tmp_path, monkeypatch, shipped):
    monkeypatch.setattr(replay, "RECORDINGS", tmp_path)
    (tmp_path / "demo.jsonl").write_text(LABEL + LINES)
    model = connect("replay:demo" if shipped else f"replay:{tmp_path}/demo.jsonl")
    replies = [model.complete(prompt) for prompt in (CODER, CODER, JUDGE)]
    assert [reply.text for reply in replies] == ["a", "c", "b"]
    assert {(reply.replayed, reply.model, reply.usage) for reply in replies} == {
        (True, "replay of m", Usage())
    }
    with pytest.raises(Exhausted):
        model.complete(CODER)


@pytest.mark.parametrize("text", ["", LINES, LABEL + '{"role": "critic", "text": ""}', LABEL + "{"])
def test_malformed_recording(tmp_path, text):
    (tmp_path / "bad").write_text(text)
    with pytest.raises(UsageError, match="not a recording"):
        connect(f"replay:{tmp_path}/bad")


def test_missing_recording(tmp_path):
    with pytest.raises(UsageError, match="neither a file"):
        connect(f"replay:{tmp_path}/missing")
