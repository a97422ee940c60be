"""Starting and watching one machine's workers, in step with the other machines.

Elastic's own monitoring would retry every exit code, send SIGTERM to a crashed worker's peers and wait 30 s for them,
and keep one store with stale keys across attempts.
"""

import contextlib
import json
import os
import select
import signal
import time
from dataclasses import asdict
from typing import Any

from safetrain.backend import driver, elastic
from safetrain.errors import GaveUp
from safetrain.launch import mailbox as mail
from safetrain.launch.cluster import Cluster
from safetrain.launch.mailbox import Mailbox, WorkerConfig
from safetrain.launch.output import Output
from safetrain.launch.signals import stop_signals
from safetrain.launch.supervisor import Supervisor
from safetrain.launch.watchdog import Workers
from safetrain.patching import do_nothing
from safetrain.policy import hangs
from safetrain.policy.restarts import Ending, RankReport
from safetrain.policy.spares import Gpus
from safetrain.processes import Child, python_arguments

_POLL = 0.05  # seconds between looks at exits
SILENCE = 90.0  # seconds after which a launcher that gives no sign of life is taken to be gone
# How long the other workers get to end by themselves, after one has ended like this.
_GRACE: dict[Ending, float] = {
    **{"crash": 0, "resize": 0, "fresh": 0, "usage": 0, "bug": 2, "peer": 3},
    **{"gave_up": 10, "preempted": 10, "exhausted": 10},
}


class Agent(elastic.LocalAgent):
    def __init__(
        self, worker: str, cluster: Cluster, ranks: int, mailbox: Mailbox, config: WorkerConfig, supervisor: Supervisor
    ) -> None:
        arguments = python_arguments(worker)
        super().__init__(arguments, ranks, cluster.rendezvous(), cluster.address, mailbox.root / "elastic")
        self._mailbox, self._config, self._supervisor, self._loopback = mailbox, config, supervisor, cluster.on_loopback
        self._attempt = 0
        self._clock = hangs.AwakeClock()
        self._workers: Workers | None = None

    def supervise(self) -> None:
        suspend = signal.signal(signal.SIGTSTP, self._suspend)
        try:
            self.meet()
            ranks = [worker.global_rank for worker in self.group.workers]
            self._supervisor.prepare(speaks=ranks[0] == 0)
            while self._supervisor.try_again(self._watch(self._start()), ranks):
                self._stop()
            with contextlib.suppress(GaveUp):  # the machine that hosts the store must be the last to go
                self._exchange("goodbye", None)
                time.sleep(0.5 * (self.group.group_world_size != 1))
        finally:
            signal.signal(signal.SIGTSTP, suspend)
            self._stop()

    def _suspend(self, *_: Any) -> None:
        """Ctrl-Z does not reach the workers, which have sessions of their own."""
        send = self._workers.send if self._workers else do_nothing
        send(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        send(signal.SIGCONT)

    def _start(self) -> Workers:
        self._attempt += 1
        config, ranks = self._config, [worker.global_rank for worker in self.group.workers]
        self._workers_store = store = elastic.open_store(loopback=self._loopback) if ranks[0] == 0 else None
        shared = store and store.port, config.launch_id, self._supervisor.wants_fresh
        config.store_port, config.launch_id, config.fresh = self._exchange("start", shared)[0]
        config.store_host = elastic.LOOPBACK if self._loopback else self.master_address()
        config.had_gpus = max(config.had_gpus, *map(self._mailbox.gpus, range(len(ranks))))
        self._mailbox.clear()
        mail.post(self._mailbox.config, config)
        outputs = [Output(self._mailbox, local) for local in range(len(ranks))]
        # Blocked signals are inherited, so that a worker meets none before it has its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
        try:
            self._workers = Workers(self._mailbox, list(map(Child, self.start_workers())), ranks, outputs)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
        return self._workers

    def _stop(self) -> None:
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.kill()
            for output in workers.outputs:
                os.close(output.descriptor)
        self.clean_up()

    def _watch(self, workers: Workers) -> list[RankReport]:
        """Wait for the attempt to end on some machine, end it on this one, and return all ranks' reports."""
        supervisor = self._supervisor
        supervisor.started()
        deadline, told, hung, looked = float("inf"), False, False, self._clock()
        timer, awake = hangs.HangTimer(supervisor.hang_timeout, looked), 0
        while None in (endings := workers.endings()) and (now := self._clock()) < deadline:
            select.select([output.descriptor for output in workers.outputs], [], [], _POLL)
            for output in workers.outputs:
                output.pump()
            deadline = min([deadline, *(now + _GRACE[ending] for ending in endings if ending in _GRACE)])
            if supervisor.stop_requested and not told:
                if all(record.activity == "start-up" for record in workers.records()):
                    break  # there is nothing to save yet
                workers.send(signal.SIGUSR1)
                told = True
            if now - looked < hangs.LOOK:
                continue
            looked = now
            supervisor.look(self._mailbox)
            self._mailbox.keep_fresh()
            self._show_life()
            # One rank that is stopped holds up the others. If all of several are, the job has been suspended.
            before, awake = awake, self._count("awake", not workers.is_stopped())
            suspended = awake == before and self.group.workers[0].world_size > 1
            if suspended:
                timer.reset(now)
            seen = workers.signs_of_life()
            counts = {sign: self._count(sign.name, sign in seen) for sign in hangs.Sign}
            hung = bool(self._count("hung", timer.has_run_out(now, counts)))
            if hung:
                break
            if self._count("failed", False):
                deadline = min(deadline, now + _GRACE["peer"])
        supervisor.look(self._mailbox)
        reports = workers.end(hung=hung)
        for local, each in enumerate(reports):
            if each.ending == "hang":
                each.message = timer.verdict(self._clock())
            visible = driver.visible(os.environ, self._mailbox.gpus(local) or len(reports) * bool(supervisor.spares))
            if len(visible) >= len(reports):
                each.gpus = asdict(Gpus(visible, len(reports), local, supervisor.spares))
            if supervisor.stop_requested and each.ending in ("killed", "crash", "peer", "hang", "exhausted"):
                each.ending, each.message = "preempted", ""
        self._count("failed", any(each.ending != "finished" for each in reports))
        machines = self._exchange("reports", [asdict(each) for each in reports])
        return sorted((RankReport(**each) for machine in machines for each in machine), key=lambda each: each.rank)

    def _count(self, name: str, add: bool) -> int:
        """A counter that all machines share for this attempt."""
        with self._in_touch():
            return int(self.group.store.add(f"safetrain/{self._attempt}/{name}", int(add)))

    def _exchange(self, name: str, value: Any) -> list[Any]:
        """Every machine's `value`, in the order of their ranks. It waits for as long as the others live.

        One machine's workers may run on long after another's have finished, as when rank 0 averages and decodes.
        """
        group, store = self.group, self.group.store
        keys = [f"safetrain/{self._attempt}/{name}/{node}" for node in range(group.group_world_size or 1)]
        with self._in_touch():
            store.set(keys[group.group_rank or 0], json.dumps(value))
            self._count(f"has/{name}/{group.group_rank or 0}", True)  # torch 2.1's store cannot be asked for a key
            for node in range(len(keys)):
                signs, heard_at = -1, self._clock()
                while not self._count(f"has/{name}/{node}", False):
                    self._show_life()
                    before, signs = signs, self._count(f"alive/{node}", False)
                    heard_at = heard_at if signs == before else self._clock()
                    if self._clock() - heard_at > SILENCE:
                        raise RuntimeError(f"machine {node} has been silent for {SILENCE:g} s")
                    time.sleep(_POLL)
            return [json.loads(store.get(key)) for key in keys]

    def _show_life(self) -> None:
        self._count(f"alive/{self.group.group_rank}", True)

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
