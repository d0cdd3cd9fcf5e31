"""An episode's key, which says when an episode in the table can stand for one that is asked for."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from uuid import uuid4

from mempi.episodes.records import VALIDATION, VALIDATIONS, Work
from mempi.rollout.base import Rollout
from mempi.types import Request
from mempi.utils.seeding import digest


@dataclass(frozen=True)
class World:
    """What shapes an episode besides its request."""

    key: str = ""  # of the agent and the environment
    task_keys: Mapping[str, str] = field(default_factory=dict)  # of each task's content, where the suite tells it
    session: str = field(default_factory=lambda: uuid4().hex)  # for episodes that do not outlast a restart


class Replicates:
    """Names the episodes of one piece of work.

    A deterministic rollout has one episode for a request, whoever asks. Elsewhere each asking gets its own
    replicate, named by the work and by how often the work has asked before. So work that is done again, after a kill or
    for a higher budget, finds its episodes in the table.

    `adviser` tells apart the memories that take part in an episode after its start.
    """

    def __init__(self, world: World, work: Work, adviser: str = "") -> None:
        self.work = work
        self._world = world
        self._adviser = adviser
        self._askings = Counter[Request]()

    def next_key(self, request: Request, rollout: Rollout, is_advised: bool = False) -> str:
        """The key of the request's next replicate."""
        key = self.peek_key(request, rollout, is_advised)
        self._askings[request] += 1
        return key

    def peek_key(self, request: Request, rollout: Rollout, is_advised: bool = False) -> str:
        """What `next_key` would give."""
        return self.key(request, rollout, is_advised, self._askings[request])

    def key(self, request: Request, rollout: Rollout, is_advised: bool = False, asking: int = 0) -> str:
        """The key of one replicate of the request; by default the first."""
        replicate: list[object] = []
        if not rollout.deterministic:
            replicate += [self._scope(is_advised), asking]
        if not rollout.resumable:
            replicate.append(self._world.session)
        fields = asdict(replace(request, temperature=float(request.temperature)))
        task_key = self._world.task_keys.get(request.task_id)
        return digest(self._world.key, task_key, fields, replicate)[:20]

    def _scope(self, is_advised: bool) -> object:
        """All validations share their episodes. Two guides then differ only where their hints do, and not by luck."""
        if is_advised:
            return [asdict(self.work), self._adviser]
        if self.work.purpose in VALIDATIONS:
            return VALIDATION
        return asdict(self.work)
