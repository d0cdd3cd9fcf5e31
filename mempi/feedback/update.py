"""Improves both heads from scored records alone, with no environment and no agent."""

import logging
from collections.abc import Sequence

import torch

from mempi.errors import require
from mempi.feedback.content import train_content
from mempi.feedback.decision import MIN_RECORDS, critic, fit_decision
from mempi.feedback.gate import Behaviour, Verdict, judge
from mempi.feedback.logged import Logged
from mempi.feedback.options import UpdateConfig
from mempi.feedback.records import Record
from mempi.guide.guide import Guide
from mempi.utils.secrets import hide_secrets, secrets_in
from mempi.utils.seeding import derive_seed

log = logging.getLogger(__name__)

GATE_EVERY = 4  # one record in this many is the gate's. Its id decides, so no later update trains on it either.
MIN_GATE_RECORDS = 30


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
    train_content(guide, training, **options.schedule)
    features = training.features(guide)
    silent = ~training.spoke
    if min(int(silent.sum()), int(training.spoke.sum())) >= MIN_RECORDS:
        fit_decision(guide.head, training, features)
        guide.threshold = 0.5
        with torch.no_grad():
            silence = critic(features[silent], training.scores[silent])(held_out.features(guide))
    else:
        log.warning("the decision head is left as it was: it needs %d records with a hint, and without", MIN_RECORDS)
        silence = training.scores.min()
    return judge(old, Behaviour.of(guide, held_out), held_out, silence, options.significance, options.margin)


def _hints_at_a_secret(record: Record) -> bool:
    """A served guide may copy a key from a task into its hint. An update on that would put the key in its weights."""
    if not record.hint:
        return False
    return hide_secrets(record.hint, secrets_in([record.task, record.observation])) != record.hint
