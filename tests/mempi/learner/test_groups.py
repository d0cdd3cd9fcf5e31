"""What a situation's group says to play and to teach, and the loss that teaches it."""

from collections import Counter

import pytest
import torch
from helpers import shake, tiny_guide

from mempi.finetuning.engine import Engine
from mempi.learner.content import Lesson, content_loss_terms
from mempi.learner.decision import held_out_probabilities
from mempi.learner.evidence import Evidence, Situation
from mempi.learner.groups import Valuer

HERE, THERE = Situation("here", "red door", ""), Situation("there", "blue gate", "")


def played(rewards, times=8):
    evidence = Evidence()
    for (situation, hint), reward in rewards.items():
        for _ in range(times):
            evidence.add_played(situation, hint, reward)
    return evidence


def group_of(evidence, situation=HERE, **options):
    return Valuer(evidence, **options).groups([situation])[0]


def test_the_best_hint_is_taught_and_equal_ones_share_the_weight():
    assert list(group_of(played({(HERE, None): 0, (HERE, "push"): 1, (HERE, "pull"): 0.5})).targets()) == ["push"]
    tied = group_of(played({(HERE, None): 0, (HERE, "push"): 1, (HERE, "pull"): 1})).targets()
    assert tied == pytest.approx({"push": 0.5, "pull": 0.5}, abs=0.05)


def test_of_two_hints_that_work_the_shorter_is_taught():
    evidence = played({(HERE, None): 0, (HERE, "push"): 1, (HERE, "shove very hard"): 1})
    assert list(group_of(evidence, length_cost=lambda hint: len(hint) / 60).targets()) == ["push"]


def test_a_hint_that_earns_half_of_the_best_reward_has_a_quarter_of_the_weight():
    evidence = played({(HERE, None): 0, (HERE, "push"): 0.5, (THERE, None): 0, (THERE, "knock"): 1})
    half_right = group_of(evidence, HERE)
    assert half_right.worth() == pytest.approx(0.5, abs=0.02)
    assert half_right.targets() == pytest.approx({"push": 0.25}, abs=0.02)


def test_the_best_idea_has_the_whole_weight_on_a_hard_task_and_none_on_a_hopeless_one():
    evidence = played({(HERE, None): 0, (HERE, "push"): 0.5, (THERE, None): 0, (THERE, "knock"): 1})
    hopeless = played({(HERE, None): 1, (HERE, "push"): 0})
    for each in (evidence, hopeless):
        each.add_idea(HERE, "push")
    assert group_of(evidence).targets() == pytest.approx({"push": 1.0})
    assert not group_of(hopeless).targets()


def test_nothing_is_taught_where_every_hint_failed():
    assert not group_of(played({(HERE, None): 1, (HERE, "push"): 0, (HERE, "pull"): 0})).targets()


def test_a_situation_borrows_the_winners_of_its_like_where_no_hint_recurs():
    evidence = Evidence()
    for number in range(40):
        kind, tool = [("oak", "push"), ("iron", "pull")][number % 2]
        situation = Situation(str(number), f"Open {kind} door {number}", "")
        evidence.add_played(situation, None, 0.0)
        evidence.add_played(situation, f"Try way w{number}: {tool} it", 1.0)
    (group,) = Valuer(evidence).groups([Situation("new", "Open iron door 99", "")])
    assert group.hints[1:] and all("pull" in hint for hint in group.hints[1:])


def test_it_borrows_none_that_names_what_only_the_other_situation_has():
    evidence = Evidence()
    for number, (item, person) in enumerate([("lamp", "Ada"), ("lamp", "Bo"), ("rope", "Ada")]):
        situation = Situation(str(number), f"Bring the {item} to {person}.", "")
        evidence.add_played(situation, None, 0.0)
        evidence.add_played(situation, f"The {item} is upstairs, and so is {person}.", 1.0)
    evidence.add_played(situation, "The rope is upstairs.", 1.0)
    evidence.add_played(Situation("3", "Bring the rope to Cy.", ""), None, 0.0)
    (group,) = Valuer(evidence).groups([Situation("new", "Bring the rope to Bo.", "")])
    assert group.hints == [None, "The rope is upstairs."]


COAT, SCARF = Situation("coat", "Tidy the coat.", ""), Situation("scarf", "Tidy the woollen scarf.", "")


def with_a_wrong_name_that_works():
    evidence = played({(SCARF, None): 0, (SCARF, "Hang the coat"): 1})
    evidence.add_hindsight(COAT, "Hang the coat", 1.0)
    return evidence


def test_the_hint_with_the_tasks_own_names_is_taught_though_a_shorter_one_with_another_tasks_works():
    evidence = with_a_wrong_name_that_works()
    for _ in range(8):
        evidence.add_hindsight(SCARF, "Hang the woollen scarf", 1.0)
    group = group_of(evidence, SCARF, length_cost=lambda hint: len(hint) / 100)
    assert list(group.targets()) == ["Hang the woollen scarf"]


def test_a_misplaced_hint_is_taught_where_nothing_else_works():
    assert list(group_of(with_a_wrong_name_that_works(), SCARF).targets()) == ["Hang the coat"]


def test_a_word_that_the_hinter_has_once_supplied_is_misplaced_nowhere():
    evidence = with_a_wrong_name_that_works()
    assert Valuer(evidence).grounding.is_misplaced(SCARF, "Fold the coat")
    evidence.add_hindsight(HERE, "Look under the coat", 0.0)
    assert not Valuer(evidence).grounding.is_misplaced(SCARF, "Fold the coat")


@pytest.mark.parametrize(
    ("told_reward", "tells_of_success", "taught"),
    [(1, True, "Hang the scarf"), (1, False, "Hang snow"), (0.5, True, "Hang snow")],
)
def test_a_shorter_hint_that_the_guide_made_up_needs_a_lead_over_a_told_solution(told_reward, tells_of_success, taught):
    evidence = played({(SCARF, None): 0, (SCARF, "Hang the scarf"): told_reward, (SCARF, "Hang snow"): 1})
    evidence.add_authorship(SCARF, "Hang the scarf", tells_of_success)
    assert list(group_of(evidence, SCARF, length_cost=lambda hint: len(hint) / 120).targets()) == [taught]


def test_a_proven_hint_stays_in_a_group_that_has_had_too_many():
    evidence = Evidence()
    situation = Situation("t", "Open the door.", "")
    evidence.add_played(situation, None, 0.0)
    for _ in range(10):
        evidence.add_played(situation, "push", 1.0)
    for number in range(100):
        evidence.add_hindsight(situation, f"knock {number}", 0.0)
    (group,) = Valuer(evidence).groups([situation])
    assert list(group.targets()) == ["push"] and "knock 99" in group.hints and len(group.hints) <= 65


def test_a_popular_hint_does_not_displace_a_situations_own_without_being_played():
    evidence = Evidence()
    for number in range(30):
        evidence.add_hindsight(Situation(str(number), f"task {number}", ""), "try harder", 1.0)
    evidence.add_hindsight(HERE, "push", 1.0)
    evidence.add_played(THERE, None, 0.0)
    group = group_of(evidence)
    targets = group.targets()
    assert "try harder" in group.hints and max(targets, key=targets.get) == "push"


def test_episodes_go_to_what_is_in_doubt():
    evidence = played({(HERE, None): 0, (HERE, "push"): 1, (HERE, "pull"): 0, (THERE, None): 0})
    evidence.add_candidate(THERE, "knock")
    evidence.add_candidate(THERE, "ring")
    settled, open_ = Valuer(evidence).groups([HERE, THERE])
    generator = torch.Generator().manual_seed(0)
    assert settled.doubt(generator) < 0.01 < open_.doubt(generator)
    assert settled.worth_playing(20, generator) == ["push"]
    assert min(Counter(open_.worth_playing(1, generator)[0] for _ in range(100))[h] for h in ("knock", "ring")) > 20


def test_a_choice_that_is_ruled_out_is_played_only_if_there_is_no_other():
    group = group_of(played({(HERE, None): 0, (HERE, "push"): 1, (HERE, "pull"): 0}))
    generator = torch.Generator().manual_seed(0)
    assert group.worth_playing(20, generator, ruled_out={None, "push"}) == ["pull"]
    assert group.worth_playing(20, generator, ruled_out=group.hints) == [None]


def test_the_gate_is_nearly_shut_where_silence_does_as_well():
    evidence = played({(HERE, None): 0, (HERE, "push"): 1, (THERE, None): 1, (THERE, "push"): 1})
    valuer = Valuer(evidence)
    assert [group.gate() for group in valuer.groups([HERE, THERE])] == pytest.approx([1, 0.2], abs=0.1)
    assert valuer.gains([HERE, THERE, HERE], ["push", "push", None]).mean.tolist() == pytest.approx([1, 0, 0], abs=0.1)


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
def test_the_loss_is_the_weighted_cross_entropy_however_it_is_cut(micro_batch_tokens):
    guide = shake(tiny_guide())
    lessons = [Lesson(HERE, {"push": 0.6, "go": 0.3}), Lesson(THERE, {"ring": 0.2})]
    terms = content_loss_terms(Engine(guide, micro_batch_tokens=micro_batch_tokens), lessons)
    weighted = tokens = 0.0
    for situation, targets in lessons:
        for hint, weight in targets.items():
            ids = guide.prompt.encode_hint(guide.tokenizer, hint)
            weighted -= weight * guide.score([(guide.encode(*situation.shown), ids)]).log_probs.sum().item()
            tokens += weight * len(ids)
    assert sum(term().item() for term in terms) == pytest.approx(weighted / tokens, rel=1e-4)


def test_held_out_probabilities_are_not_fooled_by_a_head_that_memorises():
    generator = torch.Generator().manual_seed(0)
    features, luck = torch.randn(120, 300, generator=generator), torch.randn(120, generator=generator).sign()
    assert ((held_out_probabilities(features, luck, 1.0) > 0.5) == (luck > 0)).float().mean() < 0.65
    features[:, :30] += luck[:, None]
    assert ((held_out_probabilities(features, luck, 1.0) > 0.5) == (luck > 0)).float().mean() > 0.95
