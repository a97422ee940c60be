"""The parts of the guarded step that depend on one call's arguments or settings, wired to a session's."""

from safetrain.config import GuardConfig
from safetrain.data.quarantine import Bans
from safetrain.patching import Patches
from safetrain.protocol.ballots import Ballot
from safetrain.run.failures import FailureHandler
from safetrain.run.incident_writer import IncidentWriter
from safetrain.run.session import Session
from safetrain.run.triage import Triage
from safetrain.state import rng
from safetrain.state.numbers import Numbers
from safetrain.state.training import Training
from safetrain.step.call import Call
from safetrain.step.guards import Guards
from safetrain.step.hooks import Hooks
from safetrain.step.passes import Passes
from safetrain.step.step import Step
from safetrain.step.validation import Validation


class Wiring:
    """The step and the handling of its faults. Every patch that it makes lasts as long as `patches`."""

    def __init__(
        self, session: Session, training: Training, config: GuardConfig, hooks: Hooks, patches: Patches
    ) -> None:
        votes = session.votes
        heartbeat = session.heartbeat
        reporter = session.reporter
        checkpointer = session.checkpointer
        session.registry.begin_epoch(training)
        passes = Passes(training, session.replica, config)
        self.step = Step(
            training, votes, session.replica, passes, session.registry, session.generators, heartbeat, hooks
        )
        self.guards = Guards(self.step)
        self.validation = Validation(self.guards, session.feeds, session.scorer)
        writer = IncidentWriter(
            training, reporter.epoch, votes.world_size, config, session.incidents, heartbeat, checkpointer.entries
        )
        self.triage = Triage(
            training,
            config,
            session.progress.device,
            votes,
            heartbeat,
            checkpointer.state,
            session.feeds.storage,
            writer,
        )
        self.failures = FailureHandler(
            training,
            config,
            votes,
            reporter,
            self.triage,
            session.budget,
            session.quarantine,
            session.monitor,
            session.start.invocation,
            session.splits,
            session.resources,
            is_stopped=lambda: session.publisher.stop_requested,
        )
        self.bans = session.quarantine.load(reporter.say) if config.on_bad_batch == "salvage" else Bans()
        self.bans.epoch = f"{str(session.plan.origin.get('line'))[:8]}:{reporter.epoch}"

        self.guards.install(patches)
        session.saves.install(patches)
        self.guards.outline = session.outline
        patches.callback(lambda: setattr(session, "outline", self.guards.outline))

    def measure(self, call: Call, generators: rng.RngState, numbers: Numbers) -> Ballot:
        """Measure the loss of an earlier call with today's weights, between two steps. It leaves no trace."""
        step = self.step
        drawn = step.generators.capture()
        step.generators.restore(generators)
        with numbers.as_they_were():  # They include each module's mode.
            state = step.registry.take()
            ballot = step.passes.measure(call)
            step.registry.restore(state)
            step.registry.release(state)
        step.generators.restore(drawn)
        return ballot
