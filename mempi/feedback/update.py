"""Improves both heads from scored records alone, with Stage 2's learner and no environment or agent."""

import logging
from collections.abc import Sequence
from functools import partial

import torch

from mempi.errors import require
from mempi.feedback.gate import Behaviour, Verdict, cautious_values, judge
from mempi.feedback.lessons import live_lessons, tells_a_secret
from mempi.feedback.logged import Logged
from mempi.feedback.options import UpdateConfig
from mempi.feedback.records import Record
from mempi.finetuning.engine import Engine
from mempi.finetuning.sft import SftLoop
from mempi.guide.guide import Guide
from mempi.learner.content import content_loss_terms
from mempi.learner.decision import PENALTY, fit_decision
from mempi.learner.evidence import Evidence
from mempi.learner.groups import Valuer
from mempi.utils.seeding import derive_seed

log = logging.getLogger(__name__)

GATE_EVERY = 4  # one record in this many is the gate's. Its id decides, so no later update trains on it either.
MIN_GATE_RECORDS = 30
MIN_RECORDS = 10  # with a hint, and without, to fit the decision head
LEAST_RECENCY = 1e-6


def update_guide(guide: Guide, records: Sequence[Record], options: UpdateConfig) -> Verdict:
    """Trains the guide in place on scored records, oldest first, and says whether it may be served."""
    fitting = (record for record in records if guide.prompt.fits(guide.tokenizer, record.task))
    usable = [record for record in fitting if not tells_a_secret(record.hint, record.task, record.observation)]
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

    valuer = Valuer(_evidence(training))
    old = Behaviour.of(guide, held_out, valuer.critic)
    _train_content(guide, valuer, options)
    if min(int((~training.spoke).sum()), int(training.spoke.sum())) >= MIN_RECORDS:
        _fit_decision(guide, valuer)
    else:
        log.warning("the decision head is left as it was: it needs %d records with a hint, and without", MIN_RECORDS)
    new = Behaviour.of(guide, held_out, valuer.critic)
    expected = cautious_values(valuer.critic, held_out, [record.hint or None for record in held_out.records])
    return judge(old, new, held_out, expected, options.significance, options.margin)


def _evidence(logged: Logged) -> Evidence:
    """The critic reads all that the guide's choice depended on, so the records need no weights for their arms."""
    evidence = Evidence()
    rows = zip(logged.situations, logged.records, logged.scores.tolist(), logged.recency.tolist(), strict=True)
    for situation, record, score, recency in rows:
        evidence.add_played(situation, record.hint or None, score, max(recency, LEAST_RECENCY))
    return evidence


def _train_content(guide: Guide, valuer: Valuer, options: UpdateConfig) -> None:
    if lessons := live_lessons(guide, valuer, options.seed):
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
