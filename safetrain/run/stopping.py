"""Ending a healthy run between two steps, because it was asked to stop or has run out of a resource."""

from dataclasses import dataclass
from pathlib import Path

from safetrain.checkpoint.checkpointer import Checkpointer
from safetrain.commands import Invocation
from safetrain.errors import Exhausted, Preempted
from safetrain.policy.leaks import Growth
from safetrain.records.reporter import Reporter
from safetrain.run.host import Host
from safetrain.run.progress import Progress
from safetrain.run.status_publisher import StatusPublisher
from safetrain.step.step import Step
from safetrain.watch.exhaustion import ResourceWatch


@dataclass
class Stopper:
    """Says whether this rank wants the process to end, and makes the error that ends it."""

    step: Step
    host: Host
    invocation: Invocation
    publisher: StatusPublisher
    resources: ResourceWatch
    checkpointer: Checkpointer
    progress: Progress
    reporter: Reporter

    def wants_stop(self) -> bool:
        if self.publisher.stop_requested:
            return True
        return self.host.restarts and bool(self.resources.ran_out) and self.step.training.can_resume

    def error(self, saved: Path | None) -> Preempted | Exhausted:
        """Report the stop, and return its error. All ranks call it together. `saved` is the point of this step."""
        reasons = self.step.votes.gather((self.publisher.stop_requested, self.resources.ran_out))
        if any(is_requested for is_requested, _ in reasons):
            return self._preempted(saved)
        rank, growth = next((rank, growth) for rank, (_, growth) in enumerate(reasons) if growth)
        return self._exhausted(rank, growth, saved)

    def _preempted(self, saved: Path | None) -> Preempted:
        step = self.step.training.step
        if saved is None:
            outcome = "could not save its state"
        elif self.host.resumes:
            outcome = f"saved {saved}; the same command goes on from there"
        else:
            outcome = f"saved {saved}. To go on:\n  {self.invocation.resume_from(saved)}"
        text = f"stopped by {self.host.stop_request_name} after step {step}, and {outcome}"
        self.publisher.publish(step, self.step.index, now=True)
        self.reporter.report("preempt", text, step, quiet=True)
        return Preempted(text)

    def _exhausted(self, rank: int, growth: Growth, saved: Path | None) -> Exhausted:
        step = self.step.training.step
        self.checkpointer.settle()
        text = f"rank {rank} has run out of {growth}\n  No batch is to blame, and none is skipped. "
        text += f"The state after step {step} is saved" if saved else "It goes back to the last point"
        if not self.host.restarts:
            entries = self.step.votes.gather(self.checkpointer.entries())[0]
            if entries:
                text += f". To go on:\n  {self.invocation.resume_from(entries[-1].path)}"
            self.reporter.report("stop", text, step, cause="resource")
        resource = growth.gauge.resource.name.lower()
        return Exhausted(text, rank=rank, resource=resource, trained_seconds=self.progress.healthy_seconds)
