import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kernelhone.agent.providers import Abandoned, CallFailed, Outage, command, connect, retry
from kernelhone.records.exchange import Ending, Prompt, Role

PROMPT = Prompt(Role.JUDGE, "stable é", "varying")


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.001)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return result


def started(file):
    return int(eventually(lambda: file.exists() and file.read_text()))


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_prompt_in_and_reply_out():
    reply = connect("cmd:echo $KERNELHONE_ROLE; cat").complete(PROMPT)
    assert reply.text == f"judge\n{PROMPT.text}"
    assert reply.usage.estimated and reply.usage.cost_usd is None


def test_silence_and_floods_are_results():
    assert connect("cmd:true").complete(Prompt(Role.CODER, "x" * 200_000, "")).ending is Ending.EMPTY
    reply = connect("cmd:yes").complete(PROMPT)
    assert (reply.ending, len(reply.text)) == (Ending.TRUNCATED, command.MAX_REPLY_BYTES)


def test_failures_name_their_cause_and_hide_keys(monkeypatch, tmp_path):
    monkeypatch.setenv("SOME_API_KEY", "dummy-secret-value")
    with pytest.raises(CallFailed, match=r"127.*path"):
        connect(f"cmd:{tmp_path}/missing").complete(PROMPT)
    with pytest.raises(Outage, match=r"status 3: bad \[redacted\]"):
        connect("cmd:echo bad $SOME_API_KEY >&2; exit 3").complete(PROMPT)
    monkeypatch.setattr(command, "TIMEOUT", 0.01)
    with pytest.raises(Outage, match="no reply"):
        connect("cmd:sleep 60").complete(PROMPT)


def test_one_failure_is_retried(tmp_path):
    assert connect(f"cmd:mkdir {tmp_path}/once && exit 1; echo ok").complete(PROMPT).text == "ok\n"


def test_children_end_with_the_command():
    pid = int(connect("cmd:sleep 60 & echo $!").complete(PROMPT).text)
    assert eventually(lambda: gone(pid))


def test_children_end_at_close(tmp_path):
    model = connect(f"cmd:sleep 60 & echo $! > {tmp_path}/pid; wait")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(model.complete, PROMPT)
        pid = started(tmp_path / "pid")
        model.close()
        assert isinstance(call.exception(30), Abandoned)
    assert eventually(lambda: gone(pid))


def test_children_end_when_we_are_killed(tmp_path):
    code = (
        "import sys; from kernelhone.agent.providers import connect;"
        "from kernelhone.records.exchange import Prompt, Role;"
        "connect(sys.argv[1]).complete(Prompt(Role.CODER, '', ''))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code, f"cmd:sleep 60 & echo $! > {tmp_path}/pid; wait"]
    ) as main:
        pid = started(tmp_path / "pid")
        main.kill()
    assert eventually(lambda: gone(pid))
