"""Improves both heads from scored records alone, with Stage 2's learner and no environment or agent."""

import logging
from collections.abc import Sequence
from functools import partial

import torch

from mempi.errors import require
from mempi.feedback.gate import Behaviour, Verdict, judge
from mempi.feedback.logged import Logged
from mempi.feedback.options import UpdateConfig
from mempi.feedback.records import Record
from mempi.finetuning.engine import Engine
from mempi.finetuning.sft import SftLoop
from mempi.guide.guide import Guide
from mempi.learner.content import Lesson, content_loss_terms
from mempi.learner.decision import PENALTY, fit_decision
from mempi.learner.evidence import Evidence, Situation
from mempi.learner.groups import Valuer
from mempi.utils.secrets import hide_secrets, secrets_in
from mempi.utils.seeding import derive_seed, digest

log = logging.getLogger(__name__)

GATE_EVERY = 4  # one record in this many is the gate's. Its id decides, so no later update trains on it either.
MIN_GATE_RECORDS = 30
MIN_RECORDS = 10  # with a hint, and without, to fit the decision head
LEAST_RECENCY = 1e-6


def update_guide(guide: Guide, records: Sequence[Record], options: UpdateConfig) -> Verdict:
    """Trains the guide in place on scored records, oldest first, and says whether it may be served."""
    fitting = (record for record in records if guide.prompt.fits(guide.tokenizer, record.task))
    usable = [record for record in fitting if not _hints_at_a_secret(record)]
    recency = [0.5 ** (age / options.half_life) for age in reversed(range(len(usable)))]
    is_gates = [derive_seed(each.id) % GATE_EVERY == 0 for each in usable]
    enough = min(sum(is_gates), len(usable) - sum(is_gates)) >= MIN_GATE_RECORDS
    wanted = GATE_EVERY * MIN_GATE_RECORDS
    require(enough, f"{len(usable)} records have a score, and an update needs about {wanted}; serve for longer")
    require(
        len({each.score for each in usable}) > 1,
        "every record has the same score, so there is nothing to learn; send feedback on failures and successes alike",
    )
    training, held_out = (
        Logged(guide, [usable[row] for row in rows], [recency[row] for row in rows])
        for rows in ([row for row, own in enumerate(is_gates) if own == side] for side in (False, True))
    )
    log.info("learning from %d records, with %d more for the gate", len(training.records), len(held_out.records))

    old = Behaviour.of(guide, held_out)
    valuer = Valuer(_evidence(training))
    _train_content(guide, valuer, options)
    if min(int((~training.spoke).sum()), int(training.spoke.sum())) >= MIN_RECORDS:
        _fit_decision(guide, valuer)
        beliefs = valuer.critic.beliefs([(_situation_of(record), [None]) for record in held_out.records])
        silence = torch.cat([belief.mean for belief in beliefs]).float()
    else:
        log.warning("the decision head is left as it was: it needs %d records with a hint, and without", MIN_RECORDS)
        silence = training.scores.min()
    return judge(old, Behaviour.of(guide, held_out), held_out, silence, options.significance, options.margin)


def _evidence(logged: Logged) -> Evidence:
    """The critic reads all that the guide's choice depended on, so the records need no weights for their arms."""
    evidence = Evidence()
    for record, score, recency in zip(logged.records, logged.scores.tolist(), logged.recency.tolist(), strict=True):
        evidence.add_played(_situation_of(record), record.hint or None, score, max(recency, LEAST_RECENCY))
    return evidence


def _situation_of(record: Record) -> Situation:
    """Live traffic has no task ids, and two situations may differ in their screenshots alone."""
    return Situation(digest(record.screenshot), *record.shown)


def _train_content(guide: Guide, valuer: Valuer, options: UpdateConfig) -> None:
    groups = valuer.groups(list(valuer.evidence.situations))
    lessons = [Lesson(group.situation, targets) for group in groups if (targets := group.targets())]
    if lessons:
        engine = Engine(guide)
        SftLoop(engine, lessons, partial(content_loss_terms, engine), **options.schedule).run()


@torch.no_grad()
def _fit_decision(guide: Guide, valuer: Valuer) -> None:
    situations = list(valuer.evidence.situations)
    shown = [situation.shown for situation in situations]
    gains = valuer.gains(situations, [guidance.text for guidance in guide.advise_batch(shown, threshold=0.0)])
    features = guide.score([(prompt, ()) for prompt in guide.encode_all(shown)]).features
    score_range = valuer.critic.reward_range
    fit_decision(guide.head, features, gains.mean / score_range, PENALTY)
    guide.threshold = 0.5


def _hints_at_a_secret(record: Record) -> bool:
    """A served guide may copy a key from a task into its hint. An update on that would put the key in its weights."""
    if not record.hint:
        return False
    return hide_secrets(record.hint, secrets_in([record.task, record.observation])) != record.hint
