"""The elastic agent of one machine. Elastic meets the other machines, assigns ranks and starts the workers.

This subclass replaces its monitoring, which would retry every exit code, send SIGTERM to a crashed worker's peers
and wait 30 s for them, and keep one store with stale keys across attempts.
"""

import contextlib
import json
import os
import select
import signal
import time
from dataclasses import asdict
from typing import Any, Protocol

from torch.distributed.elastic.agent.server import WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

from safetrain.adapters import elastic
from safetrain.errors import GaveUp
from safetrain.launch import orders as mail
from safetrain.launch import progress
from safetrain.launch.orders import Ending, Mailbox, Orders
from safetrain.launch.output import Output
from safetrain.launch.watchdog import Crew, Remains
from safetrain.launch.worker import stop_signals
from safetrain.patching import Patches, do_nothing
from safetrain.processes import Child

_POLL = 0.05  # seconds between looks at exits
SILENCE = 90.0  # seconds after which a launcher that gives no sign of life is taken to be gone
# How long the other workers get to end by themselves, after one has ended like this.
_GRACE: dict[Ending, float] = {"crash": 0, "resize": 0, "usage": 0, "bug": 2, "peer": 3, "gave_up": 10, "preempted": 10}


class Supervisor(Protocol):
    stop_requested: bool
    hang_timeout: float | None

    def started(self) -> None:
        """Workers now run, so a signal asks them to stop instead of ending this process."""

    def look(self, mailbox: Mailbox) -> None:
        """Called twice a second while workers run."""

    def try_again(self, remains: list[Remains], own_rank: int) -> bool:
        """Judge an attempt, given every machine's ranks. `own_rank` is the lowest on this machine."""


class Agent(LocalElasticAgent):
    def __init__(
        self, spec: WorkerSpec, mailbox: Mailbox, orders: Orders, supervisor: Supervisor, loopback: bool
    ) -> None:
        super().__init__(spec, **elastic.agent_options(mailbox.root / "elastic"))
        self._mailbox, self._orders, self._supervisor, self._loopback = mailbox, orders, supervisor, loopback
        self._attempt = 0
        self._clock = progress.AwakeClock()
        self._crew: Crew | None = None
        self._workers_store: Any = None

    def supervise(self) -> None:
        group = self._worker_group
        suspend = signal.signal(signal.SIGTSTP, self._suspend)
        try:
            self._initialize_workers(group)
            while self._supervisor.try_again(self._watch(), group.workers[0].global_rank):
                self._restart_workers(group)
            with contextlib.suppress(GaveUp):  # the machine that hosts the store must be the last to go
                self._exchange("goodbye", None)
                time.sleep(0.5 * (group.group_world_size != 1))
        finally:
            signal.signal(signal.SIGTSTP, suspend)
            self._shutdown()

    def _suspend(self, *_: Any) -> None:
        """Ctrl-Z does not reach the workers, which have sessions of their own."""
        crew = self._crew
        if crew is not None:
            crew.send(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        if crew is not None:
            crew.send(signal.SIGCONT)

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        """Once only. The machines and their ranks stay the same, which an exact resume needs."""
        if not self._attempt:
            super()._rendezvous(worker_group)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self._attempt += 1
        local_ranks = range(worker_group.spec.local_world_size)
        self._workers_store = elastic.open_store(loopback=self._loopback) if worker_group.group_rank == 0 else None
        self._orders.store_port = self._exchange("port", self._workers_store and self._workers_store.port)[0]
        self._orders.launch_id = self._exchange("id", self._orders.launch_id)[0]
        self._orders.store_host = elastic.LOOPBACK if self._loopback else elastic.master_address(self)
        self._orders.had_gpus = max(self._orders.had_gpus, *map(self._mailbox.gpus, local_ranks))
        self._mailbox.clear()
        mail.post(self._mailbox.orders, self._orders)
        outputs = [Output(self._mailbox, local) for local in local_ranks]
        with Patches() as patches:
            patches.set(signal, "signal", do_nothing)  # elastic's handlers would raise in place of ours
            # Blocked signals are inherited, so that a worker meets none before it has its handlers.
            patches.callback(signal.pthread_sigmask, signal.SIG_UNBLOCK, stop_signals())
            signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
            ids = super()._start_workers(worker_group)
            ranks = [worker.global_rank for worker in worker_group.workers]
            self._crew = Crew(self._mailbox, list(map(Child, elastic.processes_of(self))), ranks, outputs)
        return ids

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        crew, self._crew = self._crew, None
        if crew is not None:
            crew.kill()
            for output in crew.outputs:
                os.close(output.descriptor)
        super()._shutdown()

    def _watch(self) -> list[Remains]:
        """Wait for the attempt to end on some machine, end it on this one, and return all ranks' remains."""
        crew, supervisor = self._crew, self._supervisor
        assert crew is not None
        supervisor.started()
        deadline, told, hung, looked = float("inf"), False, False, self._clock()
        timer, awake = progress.HangTimer(supervisor.hang_timeout, looked), 0
        while None in (endings := crew.endings()) and (now := self._clock()) < deadline:
            select.select([output.descriptor for output in crew.outputs], [], [], _POLL)
            for output in crew.outputs:
                output.pump()
            deadline = min([deadline, *(now + _GRACE[ending] for ending in endings if ending in _GRACE)])
            if supervisor.stop_requested and not told:
                if all(record.phase == "start-up" for record in crew.records()):
                    break  # there is nothing to save yet
                crew.send(signal.SIGUSR1)
                told = True
            if now - looked < progress.LOOK:
                continue
            looked = now
            supervisor.look(self._mailbox)
            self._mailbox.keep_fresh()
            self._show_life()
            # One rank that is stopped holds up the others. If all of several are, the job has been suspended.
            before, awake = awake, self._count("awake", not crew.is_stopped())
            suspended = awake == before and self._worker_group.workers[0].world_size > 1
            if suspended:
                timer.reset(now)
            counts = self._count("progress", crew.progressed()), self._count("slow", crew.may_be_slow())
            hung = bool(self._count("hung", timer.has_run_out(now, *counts)))
            if hung:
                break
            if self._count("failed", False):
                deadline = min(deadline, now + _GRACE["peer"])
        supervisor.look(self._mailbox)
        remains = crew.end(hung=hung)
        for each in remains:
            if supervisor.stop_requested and each.ending in ("killed", "crash", "peer", "hang"):
                each.ending, each.message = "preempted", ""
        self._count("failed", any(each.ending != "finished" for each in remains))
        reports = self._exchange("remains", [asdict(each) for each in remains])
        return sorted((Remains(**each) for report in reports for each in report), key=lambda each: each.rank)

    def _count(self, name: str, add: bool) -> int:
        """A counter that all machines share for this attempt."""
        with self._in_touch():
            return int(self._shared_store().add(f"safetrain/{self._attempt}/{name}", int(add)))

    def _exchange(self, name: str, value: Any) -> list[Any]:
        """Every machine's `value`, in the order of their ranks. It waits for as long as the others live.

        One machine's workers may run on long after another's have finished, as when rank 0 averages and decodes.
        """
        group, store = self._worker_group, self._shared_store()
        keys = [f"safetrain/{self._attempt}/{name}/{node}" for node in range(group.group_world_size or 1)]
        with self._in_touch():
            store.set(keys[group.group_rank or 0], json.dumps(value))
            for node, key in enumerate(keys):
                signs, heard_at = -1, self._clock()
                while not store.check([key]):
                    self._show_life()
                    before, signs = signs, self._count(f"alive/{node}", False)
                    heard_at = heard_at if signs == before else self._clock()
                    if self._clock() - heard_at > SILENCE:
                        raise RuntimeError(f"machine {node} has been silent for {SILENCE:g} s")
                    time.sleep(_POLL)
            return [json.loads(store.get(key)) for key in keys]

    def _show_life(self) -> None:
        self._count(f"alive/{self._worker_group.group_rank}", True)

    def _shared_store(self) -> Any:
        return self._worker_group.store

    @contextlib.contextmanager
    def _in_touch(self) -> Any:
        try:
            yield
        except GaveUp:
            raise
        except RuntimeError as error:
            raise GaveUp(
                f"lost contact with the launcher of another machine ({str(error).splitlines()[0]}). "
                "The same command on every machine resumes the run."
            ) from None
