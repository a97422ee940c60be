"""Starting and watching one machine's workers, in step with the other machines.

Elastic's own monitoring would retry every exit code, send SIGTERM to a crashed worker's peers and wait 30 s for them,
and keep one store with stale keys across attempts.
"""

import contextlib
import os
import signal
import time
from dataclasses import asdict

from safetrain.backend import driver, elastic
from safetrain.errors import GaveUp
from safetrain.launch import mailbox as mail
from safetrain.launch.cluster import Cluster
from safetrain.launch.mailbox import Mailbox, WorkerConfig
from safetrain.launch.output import StderrRelay
from safetrain.launch.peers import Peers
from safetrain.launch.signals import stop_signals
from safetrain.launch.supervisor import Supervisor
from safetrain.launch.watchdog import Workers
from safetrain.policy import hangs
from safetrain.policy.restarts import Ending, RankReport
from safetrain.policy.spares import Gpus
from safetrain.processes import Child, python_arguments

_POLL_SECONDS = 0.05  # The agent looks this often for workers that have ended.
_GOODBYE_SECONDS = 0.5
# Once a worker has ended in one of these ways, the others get this many seconds to end by themselves.
_GRACE_SECONDS: dict[Ending, float] = {
    "crash": 0,
    "resize": 0,
    "fresh": 0,
    "usage": 0,
    "bug": 2,
    "peer": 3,
    "gave_up": 10,
    "preempted": 10,
    "exhausted": 10,
}


class Agent(elastic.LocalAgent):
    """Runs `ranks` processes of the module `worker`, attempt after attempt, until the supervisor wants no more."""

    _peers: Peers  # It exists once the machines have met.

    def __init__(
        self, worker: str, cluster: Cluster, ranks: int, mailbox: Mailbox, config: WorkerConfig, supervisor: Supervisor
    ) -> None:
        arguments = python_arguments(worker)
        super().__init__(arguments, ranks, cluster.rendezvous(), cluster.address, mailbox.root / "elastic")
        self._mailbox = mailbox
        self._config = config
        self._supervisor = supervisor
        self._on_loopback = cluster.on_loopback
        self._clock = hangs.AwakeClock()
        self._workers: Workers | None = None

    def supervise(self) -> None:
        """Meet the other machines and run the attempts. No worker is left when it returns or raises."""
        previous_handler = signal.signal(signal.SIGTSTP, self._suspend)
        try:
            self.meet()
            group = self.group
            self._peers = Peers(group.store, group.group_rank or 0, group.group_world_size or 1, self._clock)
            ranks = [worker.global_rank for worker in group.workers]
            self._supervisor.prepare(is_first_machine=ranks[0] == 0)
            while True:
                workers = self._start_attempt(ranks)
                reports = self._watch(workers)
                if not self._supervisor.try_again(reports, ranks):
                    break
                self._kill_workers()
            self._say_goodbye()
        finally:
            signal.signal(signal.SIGTSTP, previous_handler)
            self._kill_workers()

    def _say_goodbye(self) -> None:
        """Wait for the other launchers, since the machine that hosts the store must be the last to go."""
        with contextlib.suppress(GaveUp):
            self._peers.exchange("goodbye", None)
            if self._peers.nodes > 1:
                time.sleep(_GOODBYE_SECONDS)

    def _suspend(self, *_: object) -> None:
        """Pass Ctrl-Z on to the workers. It does not reach them by itself, since they have sessions of their own."""
        workers = self._workers
        if workers is not None:
            workers.send(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        if workers is not None:
            workers.send(signal.SIGCONT)

    def _start_attempt(self, ranks: list[int]) -> Workers:
        self._peers.begin_attempt()
        config = self._config
        store = elastic.open_store(loopback=self._on_loopback) if ranks[0] == 0 else None
        self._workers_store = store  # This reference keeps the store open until the next attempt.
        port = None if store is None else store.port
        # All machines take these three values from the first one.
        offers = self._peers.exchange("start", (port, config.launch_id, self._supervisor.wants_fresh))
        config.store_port, config.launch_id, config.fresh = offers[0]
        config.store_host = elastic.LOOPBACK if self._on_loopback else self.master_address()
        local_ranks = range(len(ranks))
        config.had_gpus = max(config.had_gpus, *map(self._mailbox.gpus, local_ranks))
        self._mailbox.clear()
        mail.post(self._mailbox.config, config)
        relays = [StderrRelay(self._mailbox.path(local_rank, "stderr")) for local_rank in local_ranks]
        # Blocked signals are inherited, so a worker meets none before it has its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
        try:
            children = [Child(process) for process in self.start_workers()]
            self._workers = Workers(self._mailbox, children, ranks, relays)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
        return self._workers

    def _kill_workers(self) -> None:
        workers = self._workers
        self._workers = None
        if workers is not None:
            workers.close()
        self.clean_up()

    def _watch(self, workers: Workers) -> list[RankReport]:
        """Wait for the attempt to end on some machine, end it on this one, and return all ranks' reports."""
        self._supervisor.started()
        timer = hangs.HangTimer(self._supervisor.hang_timeout, self._clock())
        hung = self._wait_for_end(workers, timer)
        self._supervisor.poll(self._mailbox)
        reports = workers.end(hung=hung)
        for local_rank, report in enumerate(reports):
            if report.ending == "hang":
                report.message = timer.verdict(self._clock())
            if gpus := self._gpus_of(local_rank, len(reports)):
                report.gpus = asdict(gpus)
            if self._supervisor.stop_requested and report.ending in ("killed", "crash", "peer", "hang", "exhausted"):
                report.ending = "preempted"
                report.message = ""
        self._peers.count("failed", add=any(report.ending != "finished" for report in reports))
        machines = self._peers.exchange("reports", [asdict(report) for report in reports])
        all_reports = [RankReport(**fields) for machine in machines for fields in machine]
        return sorted(all_reports, key=lambda report: report.rank)

    def _wait_for_end(self, workers: Workers, timer: hangs.HangTimer) -> bool:
        """Wait until the workers have ended, or it is time to kill them. Return whether the run hangs."""
        deadline = float("inf")
        has_asked_to_stop = False
        looked_at = self._clock()
        last_awake = 0
        while True:
            endings = workers.endings()
            now = self._clock()
            if None not in endings or now >= deadline:
                return False
            workers.relay_stderr(_POLL_SECONDS)
            for ending in endings:
                if ending in _GRACE_SECONDS:
                    deadline = min(deadline, now + _GRACE_SECONDS[ending])
            if self._supervisor.stop_requested and not has_asked_to_stop:
                if all(record.activity == "start-up" for record in workers.records()):
                    return False  # There is nothing to save yet.
                workers.send(signal.SIGUSR1)
                has_asked_to_stop = True
            if now - looked_at < hangs.LOOK:
                continue
            looked_at = now
            self._supervisor.poll(self._mailbox)
            self._mailbox.keep_fresh()
            self._peers.show_life()
            # One rank that is stopped holds up the others. If all of several are, the job has been suspended.
            awake = self._peers.count("awake", add=not workers.are_stopped())
            if awake == last_awake and self.group.workers[0].world_size > 1:
                timer.reset(now)
            last_awake = awake
            if self._run_hangs(workers, timer, now):
                return True
            if self._peers.count("failed"):
                deadline = min(deadline, now + _GRACE_SECONDS["peer"])

    def _run_hangs(self, workers: Workers, timer: hangs.HangTimer, now: float) -> bool:
        """Share this machine's signs of life, and return whether the timer has run out on any machine."""
        seen = workers.signs_of_life()
        counts = {sign: self._peers.count(sign.name, add=sign in seen) for sign in hangs.Sign}
        return self._peers.count("hung", add=timer.has_run_out(now, counts)) > 0

    def _gpus_of(self, local_rank: int, ranks: int) -> Gpus | None:
        """Return this machine's GPUs as one of its `ranks` workers sees them, or None if they do not each have one."""
        spares = self._supervisor.spares
        found = self._mailbox.gpus(local_rank)
        if not found and spares:  # The worker has not counted them, but a run with spares must be on GPUs.
            found = ranks
        visible = driver.visible(os.environ, found)
        return Gpus(visible, ranks, local_rank, spares) if len(visible) >= ranks else None
