"""The worker processes of this process, shared by all its devices.

A worker serves one target, and takes work only once it has opened that device, so early workers
go on while later ones start. Each has a thread here that talks to it. One more thread, the
supervisor, starts workers and kills those that are out of time.
"""

import atexit
import contextlib
import functools
import heapq
import itertools
import math
import operator
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from aiogpu._backends.artifacts import Target
from aiogpu._backends.seam import cores
from aiogpu._building.flows import Promise
from aiogpu._building.message import MalformedError, Message
from aiogpu._building.process import Process
from aiogpu._building.records import pack_target, unpack_error
from aiogpu._errors import BuildError, ClosedError, Error

IDLE_SECONDS = 20.0
START_SECONDS = 120.0
# A compiler that has run this long may be hung, so it no longer keeps others from a worker.
SLOW_SECONDS = 5.0
# A worker whose work was withdrawn gets this long to finish, as a new one is costly to start.
GRACE_SECONDS = 0.5
# NVIDIA creates contexts largely one at a time. Started all at once, all would be ready late.
STARTS_AT_ONCE = 4
_MAX_WORKERS = 16  # each holds a context's worth of GPU memory
_MAX_ATTEMPTS = 3
_URGENT = -1  # a turn ahead of all others


class WorkerLostError(Exception):
    """A worker was killed at its timeout, or died, in the middle of a request."""

    def __init__(self, timed_out: bool, ending: str, output: str, pid: int) -> None:
        super().__init__(ending)
        self.timed_out = timed_out
        self.ending = ending  # such as "SIGSEGV"
        self.output = output
        self.pid = pid


@dataclass(order=True)
class _WorkItem:
    turn: tuple[int, int]
    message: Message = field(compare=False)
    timeout: float = field(compare=False)
    started: Callable[[], None] = field(compare=False)
    reply: Promise[Message] = field(compare=False, default_factory=Promise)
    attempts: int = field(compare=False, default=0)

    @property
    def urgent(self) -> bool:
        return self.turn[0] == _URGENT


@dataclass(eq=False)
class _Worker:
    call: threading.Condition
    process: Process = field(default_factory=Process)
    ready: bool = False
    leaving: bool = False
    timed_out: bool = False
    request: _WorkItem | None = None
    since: float = 0.0  # when it took its request
    deadline: float = math.inf


@dataclass(eq=False)
class _TargetQueue:
    """The workers and waiting requests of one target."""

    target: Target
    waiting: list[_WorkItem] = field(default_factory=list)  # a heap
    workers: list[_Worker] = field(default_factory=list)
    idle: list[_Worker] = field(default_factory=list)
    expected: int = 0
    served: int = 0
    full_until: float = 0.0

    def add(self, request: _WorkItem) -> None:
        heapq.heappush(self.waiting, request)
        self.call_idle()

    def call_idle(self) -> None:
        # The one that worked last, so that a trickle of builds does not keep them all alive.
        if self.idle:
            self.idle.pop().call.notify()


def machine_size() -> int:
    """How many workers a device gets."""
    with contextlib.suppress(KeyError, ValueError):
        return max(1, int(os.environ["AIOGPU_BUILD_WORKERS"]))
    usable = cores()
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())
        usable = min(usable, math.ceil(quota / period))
    return min(usable, _MAX_WORKERS)


class WorkerPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.started = 0  # workers, ever
        self._capacity = size + max(size, 4)  # for all targets together
        self._lock = threading.RLock()
        self._change = threading.Condition(self._lock)
        self._queues: dict[Target, _TargetQueue] = {}
        self._sequence = itertools.count()
        self._supervised = False
        self._closed = False

    def submit(
        self,
        target: Target,
        message: Message,
        timeout: float,
        started: Callable[[], None] = lambda: None,
        rank: int = 0,
        urgent: Promise[None] | None = None,
    ) -> Promise[Message]:
        """The reply, or the worker's `Error`, or `WorkerLostError`. Cancel it to withdraw.

        `rank` counts a build's requests, so that a small build need not wait for all of a big one.
        Once `urgent` is resolved, the request goes ahead of all that are not.
        """
        with self._lock:
            queue = self._queue(target)
            turn = _URGENT if urgent is not None and urgent.done else queue.served + rank
            request = _WorkItem((turn, next(self._sequence)), message, timeout, started)
            queue.add(request)
            if urgent is not None and not request.urgent:
                urgent.when_done(functools.partial(self._promote, queue, request.turn))
        request.reply.when_done(self._wake)
        return request.reply

    def expect(self, target: Target, requests: int) -> None:
        """Starts workers for requests that will be known only when a first worker has answered."""
        with self._lock:
            queue = self._queue(target)
            queue.expected = max(queue.expected, min(requests, STARTS_AT_ONCE))

    def pids(self, *, busy: bool = False) -> list[int]:
        with self._lock:
            workers = [w for w in self._workers() if w.request is not None or not busy]
            return [worker.process.pid for worker in workers if worker.process.pid]

    def settle(self) -> None:
        """Waits until no worker is starting."""
        with self._lock:
            self._change.wait_for(lambda: all(worker.ready for worker in self._workers()))

    def retire(self) -> None:
        """Ends the workers that have no work, and waits until they are gone."""
        with self._lock:
            idle = [worker for worker in self._workers() if worker.request is None]
            for worker in idle:
                self._dismiss(worker)
            self._change.wait_for(lambda: not set(idle) & set(self._workers()))

    def close(self) -> None:
        """At exit. It does not wait: a GPU context takes a while to die."""
        with self._lock:
            self._closed = True
            workers = self._workers()
            for worker in workers:
                self._dismiss(worker)
            self._change.notify_all()
        for worker in workers:
            worker.process.remove_scratch()

    def disown(self) -> None:
        """In a forked child, where no thread of ours lives and the lock may be held for good."""
        self._closed = True
        self._lock = threading.RLock()
        self._change = threading.Condition(self._lock)
        for worker in self._workers():
            worker.process.disown()
        self._queues = {}

    def _workers(self) -> list[_Worker]:
        return [worker for queue in self._queues.values() for worker in queue.workers]

    def _queue(self, target: Target) -> _TargetQueue:
        if self._closed:
            raise ClosedError("nothing can be built while the interpreter exits")
        if not self._supervised:
            threading.Thread(target=self._supervise, name="aiogpu-pool", daemon=True).start()
            self._supervised = True
        if target not in self._queues:
            self._queues[target] = _TargetQueue(target)
        self._change.notify_all()
        return self._queues[target]

    def _wake(self) -> None:
        with self._lock:
            self._change.notify_all()

    def _promote(self, queue: _TargetQueue, turn: tuple[int, int]) -> None:
        with self._lock:
            for request in queue.waiting:
                if request.turn == turn:
                    request.turn = (_URGENT, turn[1])
            heapq.heapify(queue.waiting)
            self._change.notify_all()

    def _places(self, queue: _TargetQueue, now: float) -> tuple[int, int]:
        """How many workers have work, and how many may."""
        busy = [(w.request, w.since) for w in queue.workers if w.request and not w.leaving]
        slow = sum(now >= since + SLOW_SECONDS for _, since in busy)
        places = self.size + min(slow, 2)
        # Urgent work does not wait for workers that are all busy with what nobody waits for.
        spare = len(busy) >= places and not any(request.urgent for request, _ in busy)
        if spare and queue.waiting and queue.waiting[0].urgent:
            return len(busy), len(busy) + 1
        return len(busy), places

    def _dismiss(self, worker: _Worker) -> None:
        worker.leaving = True
        worker.process.kill()
        worker.call.notify()
        for queue in self._queues.values():
            if worker in queue.idle:
                queue.idle.remove(worker)

    # The supervisor's thread.

    def _supervise(self) -> None:
        with self._lock:
            while self._queues and not self._closed:
                now = time.monotonic()
                alarm = min((self._watch(w, now) for w in self._workers()), default=math.inf)
                for queue in list(self._queues.values()):
                    if any(request.reply.done for request in queue.waiting):
                        queue.waiting = sorted(r for r in queue.waiting if not r.reply.done)
                    self._grow(queue, now)
                    if not queue.workers and not queue.waiting:
                        del self._queues[queue.target]
                if self._queues:
                    self._change.wait(min(alarm - now, IDLE_SECONDS))
            self._supervised = False

    def _watch(self, worker: _Worker, now: float) -> float:
        """Kills the worker if it is out of time. Returns when to look at it again."""
        if worker.leaving:
            return math.inf
        if worker.request is not None and worker.request.reply.done:
            worker.deadline = min(worker.deadline, now + GRACE_SECONDS)
        if now >= worker.deadline:
            worker.timed_out = True
            self._dismiss(worker)
            return math.inf
        if worker.request is not None and now < worker.since + SLOW_SECONDS:
            return min(worker.deadline, worker.since + SLOW_SECONDS)
        return worker.deadline

    def _grow(self, queue: _TargetQueue, now: float) -> None:
        staying = [worker for worker in queue.workers if not worker.leaving]
        busy, places = self._places(queue, now)
        wanted = max(busy + len(queue.waiting), queue.expected)
        queue.expected = 0
        called = sum(worker.ready for worker in staying) - busy - len(queue.idle)
        if queue.waiting and busy < places and not called:
            queue.call_idle()  # it found no place when the request came
        if staying and now < queue.full_until:
            return
        missing = min(wanted, places) - len(staying)
        for _ in range(min(missing, STARTS_AT_ONCE - sum(not w.ready for w in staying))):
            if len(self._workers()) >= self._capacity:
                self._make_room(queue)
                return
            worker = _Worker(threading.Condition(self._lock), deadline=now + START_SECONDS)
            thread = threading.Thread(
                target=self._attend, args=(queue, worker), name="aiogpu-worker", daemon=True
            )
            try:
                thread.start()
            except RuntimeError as error:
                self._failed_to_start(queue, BuildError(f"a build worker can't start: {error}"))
                return
            queue.workers.append(worker)
            self.started += 1

    def _make_room(self, needy: _TargetQueue) -> None:
        if any(worker.leaving for worker in self._workers()):
            return
        for queue in self._queues.values():
            for worker in queue.workers:
                if queue is not needy and not queue.waiting and worker.request is None:
                    self._dismiss(worker)
                    return

    def _failed_to_start(self, queue: _TargetQueue, error: Error) -> None:
        if any(not worker.leaving for worker in queue.workers):
            # Most likely the device has no memory for another context. Make do with the others.
            queue.full_until = time.monotonic() + IDLE_SECONDS
        else:
            waiting, queue.waiting = queue.waiting, []
            for request in waiting:
                request.reply.reject(error)

    # Each worker's thread.

    def _attend(self, queue: _TargetQueue, worker: _Worker) -> None:
        process, begun = worker.process, False
        problem: Exception | None = None
        try:
            process.start()
            process.send(Message({"do": "open", "target": pack_target(queue.target)}))
            process.receive()
            if "error" in (reply := process.receive()).fields:
                raise unpack_error(reply)
            worker.ready = True
            while (request := self._take(queue, worker)) is not None:
                begun = False
                process.send(request.message)
                # Without this answer the worker had died before, and the request is not to blame.
                process.receive()
                begun = True
                request.started()
                reply = process.receive()
                with self._lock:
                    worker.request, worker.deadline = None, math.inf
                if "error" in reply.fields:
                    request.reply.reject(unpack_error(reply))
                else:
                    request.reply.resolve(reply)
                del request, reply
        except (OSError, EOFError, MalformedError, Error) as error:
            problem = error
        finally:
            self._bury(queue, worker, begun, problem)

    def _take(self, queue: _TargetQueue, worker: _Worker) -> _WorkItem | None:
        with self._lock:
            worker.deadline = math.inf
            self._change.notify_all()
            until = time.monotonic() + IDLE_SECONDS
            while not worker.leaving:
                now = time.monotonic()
                while queue.waiting and operator.lt(*self._places(queue, now)):
                    request = heapq.heappop(queue.waiting)
                    if not request.reply.done:
                        queue.served += 1
                        worker.request, worker.since = request, now
                        worker.deadline = now + request.timeout
                        self._change.notify_all()
                        return request
                if now >= until:
                    worker.leaving = True
                else:
                    queue.idle.append(worker)
                    worker.call.wait(until - now)
                    if worker in queue.idle:
                        queue.idle.remove(worker)
            return None

    def _bury(
        self, queue: _TargetQueue, worker: _Worker, begun: bool, problem: Exception | None
    ) -> None:
        with self._lock:
            dismissed = worker.leaving and not worker.timed_out
            worker.leaving = True
        ending, output = worker.process.finish()
        with self._lock:
            queue.workers.remove(worker)
            self._change.notify_all()
            request = worker.request
            if self._closed:
                return
            if not worker.ready and not dismissed:
                self._failed_to_start(queue, _start_error(worker, problem, ending, output))
            elif request is not None:
                request.attempts += 1
                if begun or worker.timed_out or request.attempts == _MAX_ATTEMPTS:
                    pid = worker.process.pid
                    request.reply.reject(WorkerLostError(worker.timed_out, ending, output, pid))
                else:
                    queue.add(request)


def _start_error(worker: _Worker, problem: Exception | None, ending: str, output: str) -> Error:
    if isinstance(problem, Error):
        return problem
    if worker.timed_out:
        reason = f"the driver did not open the device within {START_SECONDS:g} s"
    else:
        reason = f"it ended with {ending}" if ending else str(problem)
    return BuildError(f"a build worker can't start: {reason}\n{output}".rstrip(), output)


_pool: WorkerPool | None = None
_pool_lock = threading.Lock()


def shared_pool() -> WorkerPool:
    global _pool
    with _pool_lock:
        if _pool is None:
            _pool = WorkerPool(machine_size())
        return _pool


def _after_fork() -> None:
    global _pool, _pool_lock
    if _pool is not None:
        _pool.disown()
    _pool, _pool_lock = None, threading.Lock()


@atexit.register
def _at_exit() -> None:
    if _pool is not None:
        _pool.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
