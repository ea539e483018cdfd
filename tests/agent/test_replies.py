"""What the coder and the judge make of a reply."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelhone.agent import coder, judge
from kernelhone.prompts.filters import fence
from kernelhone.records.exchange import Advice, Ending, Reply, Usage

CODE = "import torch\n\n\nclass ModelNew(torch.nn.Module):\n    size = 2\n"
OLD = CODE.replace("2", "1")
NESTED = f'"""Use:\n```python\nModelNew()\n```\n"""\n{CODE}'
BROKEN = CODE.replace("= 2", "= (")
seeded = settings(max_examples=150, derandomize=True, deadline=None)


def reply(text, ending=Ending.COMPLETE):
    return Reply(text=text, model="m", usage=Usage(), ending=ending)


def block(code, language="python"):
    return f"```{language}\n{code}```\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Plan.\n{block(CODE)}Done.", CODE),
        (block(CODE, ""), CODE),
        (block(CODE, "Python title=x.py"), CODE),
        (block(CODE).replace("```", "~~~"), CODE),
        (block(CODE).replace("\n", "\r\n"), CODE),
        (f"Here it is: {block(CODE)}", CODE),
        (f"```python\n{CODE.rstrip()}```\nDone.", CODE),
        (f"```python\n{CODE}", CODE),
        ("1. Step\n" + "".join(f"   {line}\n" for line in block(CODE).splitlines()), CODE),
        (block("int x;\n", "cpp") + block(OLD) + block(CODE) + block("ModelNew()(x)\n"), CODE),
        (block(CODE) + "It hinges on\n" + block("class ModelNew:\n    ...\n"), CODE),
        (block(NESTED) + block("pip install x\n", "sh"), NESTED),
        (f"````markdown\n{block(CODE)}````", CODE),
        (block(OLD) + block(BROKEN), BROKEN),
        (f"<think>\n{block(OLD)}```python\nx = (</think>{block(CODE)}", CODE),
        (f"so ```python\n{OLD}</think>\n{block(CODE)}", CODE),
        (CODE, CODE),
        (f"Here you are.\n\n{CODE}\nThat should be faster.\n\nGood luck!", CODE),
        (
            block("N = 2\n") + block("y = 0\n") + block(CODE.replace("2", "N")),
            f"N = 2\n\n\n{CODE.replace('2', 'N')}",
        ),
    ],
)
def test_candidate_is_found(text, expected):
    assert coder.extract(reply(text)) == expected


@pytest.mark.parametrize(
    ("text", "ending", "word"),
    [
        ("Use shared memory.", Ending.COMPLETE, "ModelNew"),
        (block("import torch\n"), Ending.COMPLETE, "ModelNew"),
        (f"```python\n{CODE}", Ending.TRUNCATED, "token limit"),
        (f"<think>{block(CODE)}", Ending.TRUNCATED, "token limit"),
        ("No.", Ending.REFUSED, "refusal"),
        ("", Ending.EMPTY, "empty"),
        ("", Ending.OVERFLOW, "context"),
    ],
)
def test_no_candidate_has_a_reason(text, ending, word):
    assert word in coder.extract(reply(text, ending)).reason


def test_truncation_after_the_file_is_harmless():
    assert coder.extract(reply(f"{block(CODE)}This works bec", Ending.TRUNCATED)) == CODE


def test_model_stuck_repeating_a_fence():
    assert coder.extract(reply(block(CODE) + "```\n" * 100_000, Ending.TRUNCATED)) == CODE


PIECES = [
    "```",
    "```python",
    "~~~",
    "\n",
    "\n",
    "<think>",
    "</think>",
    '"',
    "{",
    '"remedy":',
    "\0",
    "\\",
    CODE,
]


@seeded
@given(st.lists(st.sampled_from(PIECES)).map("".join), st.sampled_from(Ending))
def test_no_reply_raises(text, ending):
    found = coder.extract(reply(text, ending))
    assert isinstance(found, coder.NoCandidate) or "class ModelNew" in found
    assert isinstance(judge.extract(reply(text, ending)), Advice | None)


@seeded
@given(st.lists(st.sampled_from(["```", "````", "```python", "~~~", "\n", "a"])).map("".join))
def test_fenced_source_comes_back_as_it_was(noise):
    code = f'{CODE}NOTE = """{noise}"""\n'
    assert coder.extract(reply(fence(code, "python"))) == code


@pytest.mark.parametrize(
    "text",
    [
        '{"finding": "a", "remedy": "b"}',
        'Sure.\n```json\n{"finding": "a",\n "remedy": "b",}\n```',
        '<think>{"finding": "x", "remedy": "y"}</think>{"remedy": "b", "finding": "a", "more": 1}',
        '{"finding": "a", "remedy": "b',
        '{"finding": "a"\n"remedy": "b"\n',
    ],
)
def test_advice_is_found(text):
    assert judge.extract(reply(text)) == Advice("a", "b")


def test_advice_in_other_forms():
    unescaped = '{"finding": "TF32", "remedy": "pass "ieee" to \\dot"}'
    assert judge.extract(reply(unescaped)) == Advice("TF32", 'pass "ieee" to \\dot')
    assert judge.extract(reply("Mask the\nlast tile.")) == Advice("", "Mask the last tile.")
    assert judge.extract(reply("I will not do that.", Ending.REFUSED)) is None
    assert judge.extract(reply("{}")) is None
    assert judge.extract(reply('{"advice":"vectorise"}')) == Advice("", '{"advice":"vectorise"}')
    rewritten = f"Mask the last tile.\n{fence(CODE, 'python')}"
    assert judge.extract(reply(rewritten)) == Advice("", "Mask the last tile.")


@seeded
@given(st.text('ab"\\{},:é', min_size=1), st.text('ab"\\{},:é', min_size=1))
def test_valid_json_is_read_exactly(finding, remedy):
    assert judge.extract(reply(json.dumps({"finding": finding, "remedy": remedy}))) == Advice(finding, remedy)
