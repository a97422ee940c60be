"""One model's training: the parts that last from one epoch to the next. Each part is handed those that it uses."""

import contextlib
import multiprocessing.util
import tempfile
import uuid
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from safetrain.backend.ddp import Replica, unwrap
from safetrain.backend.votes import VoteGroup
from safetrain.checkpoint import changes, lineage, planning
from safetrain.checkpoint.checkpointer import Checkpointer
from safetrain.checkpoint.contents import TrainingState
from safetrain.checkpoint.incidents import Incidents
from safetrain.checkpoint.memory import Memory
from safetrain.checkpoint.point import Facts
from safetrain.checkpoint.points import Points
from safetrain.checkpoint.saving import SafeSaves
from safetrain.data.feed import Feeds
from safetrain.data.quarantine import Quarantine
from safetrain.errors import UsageError
from safetrain.policy.budget import SkipBudget
from safetrain.policy.crashes import CrashHistory
from safetrain.policy.rollbacks import RollbackHistory
from safetrain.policy.splits import SplitHistory
from safetrain.recipe import rates, tokens
from safetrain.recipe.names import MODULE_STATE
from safetrain.records import events
from safetrain.records.folder import Folder
from safetrain.records.heartbeat import Heartbeat
from safetrain.records.reporter import Reporter
from safetrain.resources import Reserve
from safetrain.run.launched import Launch
from safetrain.run.progress import Progress
from safetrain.run.status_publisher import StatusPublisher
from safetrain.state import health, rng, sources
from safetrain.state.entries import Entries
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
    """It lives in an attribute of its model, and is left out of the model's copies. Making one is a collective call."""

    def __init__(self, loop: Training, launch: Launch | None, start: planning.Start | None) -> None:
        self.launch, self.start, self.model = launch, launch or start or planning.Start(), weakref.ref(loop.model)
        self.resumes = bool(launch or start)  # when the same command is given again
        self.heartbeat = launch.heartbeat if launch else Heartbeat()
        plan = launch.plan(loop.params) if launch else None
        self.votes = votes = VoteGroup(self.heartbeat, alone=loop.is_alone)
        if launch is None:
            self.start = replace(self.start, id=votes.gather(uuid.uuid4().hex)[0])
            if start is not None and not loop.is_diagnostic:
                plan = _plan_of_line(self.start, loop)
        self.plan = plan = plan or planning.Plan({"line": self.start.id})
        self.folder = folder = Folder(loop.params["exp_dir"], self._scratch() if loop.is_diagnostic else None)
        self.reporter = Reporter(folder, votes.rank)
        self.progress = Progress(folder, self.heartbeat, votes.rank, loop.device)

        self.saves = launch.saves if launch else SafeSaves(self.heartbeat)
        self.line = self.saves.line = lineage.Line(
            folder, plan.origin, plan.source, lineage.not_from_training(loop.params)
        )
        self.saves.exempt = exempt = health.non_finite(dict(loop.module.named_buffers()))
        model_state = ModelState(loop.module, (self, *loop.arguments.values()), always_saved=MODULE_STATE)
        self.registry = Registry(loop, model_state)
        self.replica = Replica(loop.model)
        self.generators = rng.Generators(loop.device)
        self.feeds = Feeds(self.generators, self.heartbeat, votes.rank, votes.world_size)
        self.quarantine = Quarantine(Folder(folder.exp_dir), folder)
        self.incidents = Incidents(folder)
        self.budget = SkipBudget()
        self.splits = SplitHistory()
        self.resources = ResourceWatch(loop.device, launch.reserve if launch else Reserve())
        self.rollbacks = RollbackHistory()
        self.monitor = DivergenceMonitor(votes, self.generators, self.reporter)

        self.scorer = Scorer(model_state, self.generators)
        self.learning = LearningWatch(self.reporter, self.line, self.start)
        setup = {**planning.setup_of(loop.params), "world_size": votes.world_size}
        args = plan.flags if self.resumes else changes.flags_of(loop.params)
        facts = Facts(
            setup=setup,
            origin=plan.origin,
            flags=rates.flags(loop.params),
            args=args,
            params={
                key: value for key, value in (plan.params or changes.flags_of(loop.params)).items() if key not in args
            },
            sources=sources.checksums(),
            exempt=exempt,
            tokens=tokens.token_set(loop.arguments),
        )
        state = TrainingState(
            votes.rank,
            self.registry,
            self.replica,
            facts,
            [self.generators, self.monitor, self.rollbacks, self.learning],
        )
        stores = Points(self.line), Memory(folder, launch.slots_for(loop.module) if launch else ())
        self.checkpointer = Checkpointer(*stores, state, votes, self.heartbeat, self.reporter, plan.points_are_ours)
        self.crashes = CrashHistory(events.read(folder) if launch else (), setup, plan.origin.get("line"))
        self.health_check = HealthCheck(votes)
        self.warner = Warner(
            self.reporter, plan.origin.get("line"), events.read(folder) if plan.continues or launch else ()
        )
        self.first_alarms = launch.loads.mismatches(loop) if launch else []
        self.publisher = StatusPublisher(folder, launch, votes.rank, self.warner, self.start.invocation)
        self.locks = contextlib.ExitStack()  # of a decorated script whose epoch loop is not known
        multiprocessing.util.Finalize(self, self.locks.close, exitpriority=0)
        self.has_said_what_holds = False
        self.not_exact: list[str] = []  # the reasons that have been given
        self.inexact_resume: str | None = None  # why this process does not go on exactly from the last
        self.variables_at_end: Entries = {}  # of the loop, in a point from its end that has just been restored
        self.outline: Any = None  # of the loss function's last good result
        self.before_epoch_save: Callable[[], object] | None = None

        views = votes.gather((str(plan.path), self.crashes.blocked))
        if any(view != views[0] for view in views):
            raise UsageError(f"the ranks see different files in {folder.exp_dir}. It must be on a shared disk.")

    def _scratch(self) -> Path:
        if self.launch is not None and self.launch.scratch is not None:
            return self.launch.scratch
        self._temporary = tempfile.TemporaryDirectory(prefix="safetrain-")
        return Path(self._temporary.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()

    @classmethod
    def of(cls, loop: Training, launch: Launch | None, start: planning.Start | None = None) -> "Session":
        session = cls.guarding(loop.model)
        wanted = loop.model, Folder(loop.params["exp_dir"]).exp_dir
        if session is None or (session.model(), session.folder.exp_dir) != wanted:
            vars(loop.module).pop(_ATTRIBUTE, None)
            session = vars(loop.module)[_ATTRIBUTE] = cls(loop, launch, start)
        session.reporter.tb_writer = loop.tb_writer
        return session

    @staticmethod
    def guarding(value: object) -> "Session | None":
        """The session of `value`, if that is a guarded model or the module inside one."""
        session = vars(unwrap(value)).get(_ATTRIBUTE) if isinstance(value, torch.nn.Module) else None
        return session if isinstance(session, Session) else None

    def abandon(self, loop: Training) -> None:
        """After an error, free the ranks that wait for this one."""
        self.resources.reserve.release()
        self.locks.close()
        if self.launch is None:  # a launcher must hear of the error before the other ranks time out
            with contextlib.suppress(Exception):
                self.checkpointer.settle()
        self.votes.leave()
        vars(loop.module).pop(_ATTRIBUTE, None)


def _plan_of_line(start: planning.Start, loop: Training) -> planning.Plan:
    """The epoch loop may have made it, before the ranks had agreed on an id for a new line of training."""
    folder = Folder(loop.params["exp_dir"])
    plan = start.plans.pop(folder.exp_dir, None) or planning.decide_without_launcher(start, folder, loop.params)
    if not plan.continues:
        plan.origin["line"] = start.id
    return plan
