"""One model's training: the parts that last from one epoch to the next. Each part is handed those that it uses."""

import contextlib
import multiprocessing.util
import weakref
from collections.abc import Sequence

import torch

from safetrain.backend.ddp import Replica, unwrap
from safetrain.checkpoint import changes, lineage, planning
from safetrain.checkpoint.checkpointer import Checkpointer
from safetrain.checkpoint.contents import Stateful, TrainingState
from safetrain.checkpoint.incidents import Incidents
from safetrain.checkpoint.memory import Memory
from safetrain.checkpoint.point import Facts
from safetrain.checkpoint.points import Points
from safetrain.conventions.names import EXP_DIR, MODULE_STATE, WORLD_SIZE
from safetrain.data.feed import Feeds
from safetrain.data.quarantine import Quarantine
from safetrain.errors import UsageError
from safetrain.policy.budget import SkipBudget
from safetrain.policy.crashes import CrashHistory
from safetrain.policy.rollbacks import RollbackHistory
from safetrain.policy.splits import SplitHistory
from safetrain.recipe import rates, tokens
from safetrain.records import events
from safetrain.records.folder import Folder
from safetrain.records.reporter import Reporter
from safetrain.run.host import Host
from safetrain.run.progress import Progress
from safetrain.run.protections import Exactness
from safetrain.run.resume import Resumer
from safetrain.run.status_publisher import StatusPublisher
from safetrain.state import health, rng, sources
from safetrain.state.registry import Registry
from safetrain.state.snapshot import ModelState
from safetrain.state.training import Training
from safetrain.step.scoring import Scorer
from safetrain.watch.exhaustion import ResourceWatch
from safetrain.watch.health_check import HealthCheck
from safetrain.watch.learning import LearningWatch
from safetrain.watch.monitor import DivergenceMonitor
from safetrain.watch.warner import Warner

_ATTRIBUTE = "_safetrain_session"


class Session:
    """The parts that guard one model. All ranks must make their sessions together.

    A session lives in an attribute of its model, and is left out of the model's copies.
    """

    def __init__(self, training: Training, host: Host) -> None:
        provisions = host.provide(training)
        self.host = host
        self.model = weakref.ref(training.model)
        self.start = provisions.start
        self.plan = provisions.plan
        self.folder = provisions.folder
        self.votes = provisions.votes
        self.heartbeat = provisions.heartbeat
        self.saves = provisions.saves
        self._scratch = provisions.scratch
        rank = self.votes.rank
        line_id = self.plan.origin.get("line")

        # The records.
        self.reporter = Reporter(self.folder, rank)
        self.progress = Progress(self.folder, self.heartbeat, rank, training.device)
        self.incidents = Incidents(self.folder)
        inputs = lineage.not_from_training(training.params)
        self.line = lineage.Line(self.folder, self.plan.origin, self.plan.source, inputs)

        # The state and the data.
        exempt = health.non_finite(dict(training.module.named_buffers()))
        self.saves.line = self.line
        self.saves.exempt = exempt
        model_state = ModelState(training.module, (self, *training.arguments.values()), always_saved=MODULE_STATE)
        self.registry = Registry(training, model_state)
        self.replica = Replica(training.model)
        self.generators = rng.Generators(training.device)
        self.exactness = Exactness()
        self.feeds = Feeds(self.generators, self.heartbeat, rank, self.votes.world_size)
        self.quarantine = Quarantine(Folder(self.folder.exp_dir), self.folder)
        self.outline: object = None  # the `results.outline` of the loss function's last good result

        # The watchers, and what they remember.
        self.budget = SkipBudget()
        self.splits = SplitHistory()
        self.rollbacks = RollbackHistory()
        self.resources = ResourceWatch(training.device, provisions.reserve)
        self.monitor = DivergenceMonitor(self.votes, self.generators, self.reporter)
        self.scorer = Scorer(model_state, self.generators)
        self.learning = LearningWatch(self.reporter, self.line, self.start)
        self.health_check = HealthCheck(self.votes)
        self.first_alarms = list(provisions.alarms)  # The first epoch gives these.

        facts = self._facts(training, exempt)
        self.checkpointer = self._checkpointer(facts, provisions.slots)
        self.resumer = Resumer(
            self.plan,
            self.start,
            self.checkpointer,
            self.saves,
            self.feeds,
            self.rollbacks,
            self.exactness,
            self.progress,
            self.reporter,
        )

        self.crashes = CrashHistory(events.read(self.folder) if host.restarts else (), facts.setup, line_id)
        may_have_warned = self.plan.continues or host.restarts
        self.warner = Warner(self.reporter, line_id, events.read(self.folder) if may_have_warned else ())
        self.publisher = StatusPublisher(provisions.status, rank, self.warner)
        self.locks = contextlib.ExitStack()  # It holds the folder's lock if the script's epoch loop is not known.
        multiprocessing.util.Finalize(self, self.locks.close, exitpriority=0)
        self._require_shared_folder()

    def _facts(self, training: Training, exempt: list[str]) -> Facts:
        params = training.params
        args = self.plan.flags if self.host.resumes else changes.flags_of(params)
        before_training = self.plan.params or changes.flags_of(params)
        return Facts(
            setup={**planning.setup_of(params), WORLD_SIZE: self.votes.world_size},
            origin=self.plan.origin,
            flags=rates.flags(params),
            args=args,
            params={key: value for key, value in before_training.items() if key not in args},
            sources=sources.checksums(),
            exempt=exempt,
            tokens=tokens.token_set(training.arguments),
        )

    def _checkpointer(self, facts: Facts, slots: Sequence[str]) -> Checkpointer:
        parts: list[Stateful] = [self.monitor, self.rollbacks, self.learning]
        return Checkpointer(
            Points(self.line),
            Memory(self.folder, slots),
            TrainingState(self.votes.rank, self.registry, self.replica, facts, parts),
            self.votes,
            self.heartbeat,
            self.reporter,
            self.plan.points_are_ours,
        )

    def _require_shared_folder(self) -> None:
        views = self.votes.gather((str(self.plan.path), self.crashes.blocked))
        if any(view != views[0] for view in views):
            raise UsageError(f"the ranks see different files in {self.folder.exp_dir}. It must be on a shared disk.")

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a pickle of the model gets an empty tuple in place of the session."""
        return tuple, ()

    @classmethod
    def of(cls, training: Training, host: Host) -> "Session":
        """Return the session of that model in that experiment. It is made if there is none."""
        session = cls.guarding(training.model)
        wanted = training.model, Folder(training.params[EXP_DIR]).exp_dir
        if session is None or (session.model(), session.folder.exp_dir) != wanted:
            vars(training.module).pop(_ATTRIBUTE, None)
            session = cls(training, host)
            vars(training.module)[_ATTRIBUTE] = session
        session.reporter.tb_writer = training.tb_writer
        return session

    @staticmethod
    def guarding(value: object) -> "Session | None":
        """Return the session of `value`, if that is a guarded model or the module inside one."""
        session = vars(unwrap(value)).get(_ATTRIBUTE) if isinstance(value, torch.nn.Module) else None
        return session if isinstance(session, Session) else None

    def abandon(self, training: Training) -> None:
        """End the session after an error, and free the ranks that wait for this one."""
        self.resources.reserve.release()
        self.locks.close()
        # A host that reports the error must hear of it before the other ranks time out, so no write is waited for.
        if not self.host.reports_ending:
            with contextlib.suppress(Exception):
                self.checkpointer.settle()
        self.votes.leave()
        vars(training.module).pop(_ATTRIBUTE, None)
