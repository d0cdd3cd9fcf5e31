"""A rubric's criteria are read as they were meant, or the user is told."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mempi.errors import MempiError
from mempi_envs.writing.criteria import parse_criteria
from mempi_envs.writing.rubric import Rubric

BOTH = [("contains", "voucher"), ("max_words", "9")]


def pairs(rubric):
    return [(each.test, each.value) for each in parse_criteria(rubric)]


def suite_of(rubric, judge=None, **more):
    Path("rubrics.json").write_text(json.dumps({"task": "mail", "prompt": "Say sorry.", "rubric": rubric, **more}))
    return Rubric("rubrics.json", judge)


@pytest.mark.parametrize("between", ["\n", "; ", ";", ", ", " | ", "\\n", "<br>", ". ", " and ", ", and ", " / ", "\t"])
def test_two_criteria_on_a_line_are_both_graded(between):
    assert pairs(f"Max words: 9{between}contains: voucher") == BOTH[::-1]
    env = suite_of(f"contains: voucher{between}max_words: 9").make_env()
    for text, score in (("Here is a voucher.", 1), ("A voucher " + "too long " * 9, 0.5)):
        env.reset(seed=0)
        assert env.step(text)[1] == score


@pytest.mark.parametrize(
    ("rubric", "wanted"),
    [
        ("Contains: \u201cvoucher\u201d; max-words: 9;", BOTH),
        ("- **contains:** `voucher`\n- **max_words**: 9", BOTH),
        ("contains: 'voucher',\nmax_words: 9", BOTH),
        ('contains: "tea", "milk" and "jam"', [("contains", "tea"), ("contains", "milk"), ("contains", "jam")]),
        ("avoids: ['tea', 'milk']", [("avoids", "tea"), ("avoids", "milk")]),
        ('avoids: "tea" or "milk"', [("avoids", "tea"), ("avoids", "milk")]),
        ('contains: "tea; max_words: 9"', [("contains", "tea; max_words: 9")]),
        ("starts_with: Subject: Dear Jo,", [("starts_with", "Subject: Dear Jo,")]),
        ("avoids: don't; contains: we're", [("avoids", "don't"), ("contains", "we're")]),
        ("avoids: 'we can't'", [("avoids", "we can't")]),
        ("contains: at 10:30", [("contains", "at 10:30")]),
        ("avoids: **", [("avoids", "**")]),
        ("avoids: ;", [("avoids", ";")]),
        ("avoids: ;\navoids: '", [("avoids", ";"), ("avoids", "'")]),
    ],
)
def test_a_phrase_is_read_as_it_was_meant(rubric, wanted):
    assert pairs(rubric) == wanted


@pytest.mark.parametrize(
    ("rubric", "cause"),
    [
        ("contains: voucher max_words: 9", "may hold another criterion"),
        ("contains: voucher, max_word: 9", "may hold another criterion"),
        ("contains: voucher; tone: polite", "may hold another criterion"),
        ('contains: "tea" or "milk"', "more than one phrase"),
        ('contains: ""', "has no phrase"),
        ("max_words: few", "takes a whole number"),
        ("Be kind.", "does not start with one of contains"),
    ],
)
def test_an_unclear_rubric_is_refused_or_left_to_the_judge(rubric, cause):
    with pytest.raises(MempiError, match=f"rubrics.json, line 1: this rubric needs a judge.*{cause}"):
        suite_of(rubric)
    assert suite_of(rubric, judge=object()).briefs


@pytest.mark.parametrize("phrase", ["sorry, sadly", "sorry or sadly", "sorry.", "sorry (any case)"])
def test_a_phrase_that_looks_like_more_is_refused_unless_it_is_quoted(phrase):
    assert pairs(f'avoids: "{phrase}"') == [("avoids", phrase)]
    with pytest.raises(MempiError, match=r"line 1: .*put quotes around each phrase"):
        suite_of(f"avoids: {phrase}")


def test_a_reference_that_fails_its_rubric_gets_a_warning(caplog):
    suite_of("contains: a refund and a voucher", reference="Here is a voucher, and a refund.")
    assert "line 1: the reference fails its own rubric" in caplog.text


@given(
    st.lists(st.sampled_from(["contains:", "max_words:", "a", "9", " and ", *" ;,.\n\"'*"]), max_size=9).map("".join)
)
def test_any_rubric_gives_usable_criteria_or_a_cause(rubric):
    try:
        found = pairs(rubric)
    except ValueError as error:
        assert str(error)
    else:
        assert found and all(value.strip() and (test == "contains" or value.isdecimal()) for test, value in found)
