"""The rules of ordering.

1. A command depends on the unfinished commands whose ranges conflict with its own.
2. The order of queueing respects those dependencies. So a command goes straight into the ready
   queue of its priority, and a batch is simply the front of the highest queue.
3. The exception is a *held* command: one that waits for a build or a gate, or for a command that
   is held. It joins its queue when the last hold is lifted, which is after its dependencies have.
4. What a command depends on inherits its priority.
5. A *host* command (a large transfer, the marker of `after`) never joins a queue. It holds its
   dependants until its owner ends it.
6. A failing command keeps its place and runs as nothing. When its turn comes it spoils what it was
   to write, and so fails whatever reads that later.
7. A pending command without dependants can be withdrawn, as if it had never been queued.
8. Batches end in the order in which they were submitted.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from operator import attrgetter

from aiogpu._errors import Error
from aiogpu._scheduling.faults import Faults
from aiogpu._scheduling.hazards import track, untrack
from aiogpu._scheduling.ledger import Lane, Ledger
from aiogpu._scheduling.ranges import Memory, Span
from aiogpu._scheduling.window import Batch, Window
from aiogpu._scheduling.work import (
    DONE,
    FAILED,
    NOTHING,
    PENDING,
    RUNNING,
    WITHDRAWN,
    Command,
    Failure,
    Op,
)

_by_level = attrgetter("level")
_by_seq = attrgetter("seq")
_LIFTS_AT_ONCE = 2048  # opening a gate on a million commands is done in slices


class Scheduler:
    def __init__(self, window: Window) -> None:
        self.window = window
        self.ledger = Ledger()
        self.faults = Faults()
        self.seq = 0
        self.ready: dict[int, deque[Command]] = {}
        self.lifts: deque[Command] = deque()  # each entry is one hold to take off
        self.freed: list[Memory] = []  # dropped, and no longer in use: for the owner to collect
        self.failed: set[Lane] = set()  # those with new failures: likewise
        self._untracked: Command | None = None

    def add(self, command: Command, after_marker: bool = True) -> None:
        """Queues a command. To hold it, set `holds` first."""
        command.seq = self.seq = self.seq + 1
        op = command.op
        lane = command.lane
        if self._untracked is not None:
            self._catch_up()
        if op.settled and not self.ledger.commands and lane.marker is None:
            # Alone, it depends on nothing. A replay may touch thousands of buffers, so they are
            # entered only if other work turns up before it ends.
            self._untracked = command
        else:
            deps = track(command, op.writes, op.reads)
            if lane.marker is not None and after_marker:
                self._follow_marker(command, lane.marker, deps)
            if deps:
                self._depend(command, deps)
            if not op.users:
                for memory in op.memories:
                    memory.users += 1
            op.users += 1
        lane.commands.append(command)
        self.ledger.commands.append(command)
        if not command.holds:
            try:
                self.ready[command.priority].append(command)
            except KeyError:
                self.ready[command.priority] = deque([command])

    def share(self, command: Command, variables: Span) -> None:
        """Adds a write of its program's own variables to a held command with its own operation."""
        op, earlier = command.op, command.deps
        op.writes = [*op.writes, variables]
        op.memories.append(variables.memory)
        variables.memory.users += 1
        self._depend(command, track(command, [variables], ()))
        command.deps = [*earlier, *command.deps]

    def add_fence(self, lane: Lane, ledger: Ledger) -> Command:
        fence = Command(NOTHING, b"", lane)
        fence.seq = self.seq = self.seq + 1
        fence.more().kept = True
        if ledger.commands:
            ledger.fences.append(fence)
        else:
            fence.state = DONE
        return fence

    def add_marker(self, lane: Lane, deps: list[Command]) -> Command:
        """A host command that the lane's later work waits for. It is no work itself."""
        marker = Command(NOTHING, b"", lane)
        marker.seq = self.seq = self.seq + 1
        marker.holds = 1
        if lane.marker is not None:
            self._follow_marker(marker, lane.marker, deps)
        self._depend(marker, deps)
        lane.marker = marker
        return marker

    def end_marker(self, marker: Command) -> None:
        marker.state = DONE if marker.failure is None else FAILED
        marker.level = -1
        for dep in marker.deps:
            dep.dependants -= 1
        marker.deps = ()
        for waiter in marker.waiters or ():
            if waiter.state == PENDING and waiter.failure is None:
                waiter.failure = marker.failure
        self.release_waiters(marker)
        notify(marker)

    def lift(self, command: Command) -> None:
        """Takes one hold off."""
        self.lifts.append(command)

    def boost(self, commands: Iterable[Command], priority: int) -> None:
        """Raises these commands, and all that they wait for, to this priority."""
        stack = list(commands)
        moved = []
        while stack:
            command = stack.pop()
            if command.state == PENDING and command.priority < priority:
                command.priority = priority
                stack += command.deps
                if not command.holds:
                    moved.append(command)
        if moved:
            # Their places in the lower queue are skipped, as they will have run by then.
            self.ready.setdefault(priority, deque()).extend(sorted(moved, key=_by_seq))

    def drop(self, memory: Memory) -> None:
        """The memory's owner is gone. It appears in `freed` once no command uses it."""
        if self._untracked is not None and memory in self._untracked.op.memories:
            self._catch_up()
        if memory.users:
            memory.dropped = True
        else:
            self._free(memory)

    def retain(self, op: Op) -> None:
        """Keeps the operation's memory from being freed, as a command would, until `release`."""
        for memory in op.memories:
            memory.users += 1

    def release(self, op: Op) -> None:
        for memory in op.memories:
            memory.users -= 1
            if not memory.users:
                self._free(memory) if memory.dropped else memory.forget()

    def take(self) -> Batch | None:
        """The next batch, if any work is ready and the window has room."""
        if self.lifts:
            self._lift_some()
        ready = self.ready
        if not ready:
            return None
        priority = max(ready)
        queue = ready[priority]
        batch = Batch(priority)
        self._fill(batch, queue, *self.window.room(priority))
        if queue:
            batch.cut = True
        else:
            del ready[priority]
        if not batch.commands and not batch.runnable:
            return None if queue else self.take()
        if len(batch.runnable) > 1:
            batch.runnable.sort(key=_by_level)
        self.window.enter(batch)
        return batch

    def is_clear(self, lane: Lane) -> bool:
        """Whether a new command on this lane would be first in line, with nothing to fail it."""
        in_flight = sum([len(batch.commands) for batch in self.window.batches])
        return len(self.ledger) == in_flight and lane.marker is None and not self.faults.memories

    def reject(self, batch: Batch, rejected: Sequence[Command], error: Error) -> None:
        """The driver refused these commands of the newest batch. Fails them and their readers."""
        first = batch.runnable.index(rejected[0])
        # A part of a long command stands for that command.
        owners = [command if command.seq else command.deps[0] for command in rejected]
        for command, owner in zip(rejected, owners, strict=True):
            command.failure = owner.failure = Failure(error, owner)
        self.faults.judge_again(sorted(batch.commands, key=_by_level))
        batch.runnable[first:] = [c for c in batch.runnable[first:] if c.failure is None]

    def submitted(self, batch: Batch) -> tuple[int, int]:
        """Returns how many launches and barriers went with it."""
        launches = barriers = level = 0
        for command in batch.runnable:
            op = command.op
            launches += op.launches
            barriers += op.barriers
            if command.level != level:
                level = command.level
                barriers += 1
        # To the next batch, everything in flight is one level, with a barrier after it if needed.
        for command in batch.commands:
            command.level = 0
        return launches, barriers

    def retire(self, batch: Batch) -> None:
        """The oldest batch has ended."""
        self.window.leave(batch)
        self.end(batch.commands)

    def end_host(self, command: Command) -> None:
        """Ends a host command, with its `failure` if it has one."""
        self.faults.mark(command)
        self.release_waiters(command)
        self.end([command])

    def release_waiters(self, command: Command) -> None:
        if command.waiters:
            self.lifts.extend(command.waiters)
        command.waiters = None

    def withdraw(self, command: Command) -> bool:
        return not (command.extra and command.extra.kept) and self.withdraw_all([command])

    def withdraw_all(self, commands: Iterable[Command]) -> bool:
        """Takes them last first, and stops at one that must stay. True if any went.

        A kept command is no reason to stop. It is taken out with the others and then put back, so
        that it depends on none of them.
        """
        taken, kept = [], []
        # Of the commands that share an operation, the first decides what is left in its ranges.
        first: dict[object, Command] = {}
        for command in commands:
            extra = command.extra
            stays = extra is not None and extra.kept
            if command.state != PENDING or command.dependants:
                if stays:
                    continue
                break
            for dep in command.deps:
                dep.dependants -= 1
            if stays:
                kept.append(command)
            else:
                # At once, since whoever gives the next one may end a marker that this waited for.
                command.state, command.failure = WITHDRAWN, None
                taken.append(command)
            first[command if extra and extra.filled else command.op] = command
        if first and self._untracked is not None:
            self._catch_up()
        for command in sorted(first.values(), key=_by_seq, reverse=True):
            untrack(command)
        for command in taken if kept else ():
            self.release_waiters(command)
        for command in reversed(kept):
            command.more().filled = ()
            self._depend(command, track(command, command.op.writes, command.op.reads))
        if taken:
            self.end(taken, WITHDRAWN)
        return bool(taken)

    def tail(self, lane: Lane) -> Iterable[Command]:
        """The lane's commands that may be in its tail, last first. Stop at one that must stay."""
        for command in reversed(list(lane.commands)):
            if command.seq < lane.floor:
                return
            if command.state != WITHDRAWN:
                yield command

    def end(self, commands: Sequence[Command], state: int = DONE) -> None:
        """Ends commands, then the fences behind them, and tells whoever waits."""
        lanes = set()
        watched = []
        for command in commands:
            op = command.op
            if command is self._untracked:
                self._untracked = None
            else:
                op.users -= 1
                if not op.users:
                    for memory in op.memories:
                        memory.users -= 1
                        if memory.users:
                            continue
                        if memory.dropped:
                            self._free(memory)
                        elif (whole := memory.whole) is not None and not whole.readers:
                            whole.writer = None
                        else:
                            memory.forget()
            command.state = state
            command.level = -1
            command.deps = ()
            command.op = NOTHING
            lane = command.lane
            lane.stale += 1
            lanes.add(lane)
            if command.failure is not None:
                self._note_failure(command, command.failure)
            if command.extra is not None and command.extra.callbacks:
                watched.append(command)
        self.ledger.stale += len(commands)
        for ledger in (*lanes, self.ledger):
            for fence in ledger.settle():
                fence.state = DONE
                watched.append(fence)
        bug = None
        for command in watched:
            try:
                notify(command)
            except Exception as error:
                bug = error  # the others must still hear, as they are in no ledger any more
        if bug is not None:
            raise bug

    def _fill(self, batch: Batch, queue: deque[Command], weight: int, seconds: float) -> None:
        commands, runnable = batch.commands, batch.runnable
        spoiled = self.faults.memories
        used, spent = 0, 0.0
        while queue and used < weight and spent < seconds:
            command = queue.popleft()
            if command.state:
                continue  # withdrawn, or run already at a higher priority
            level = 0
            for dep in command.deps:
                if dep.level >= level:
                    level = dep.level + 1
            command.level = level
            op = command.op
            if spoiled or command.failure is not None:
                self.faults.judge(command)
            if command.failure is not None:
                used += 1
            elif op.parts:
                if used + op.parts[command.more().next_part].weight > weight and (
                    used or self.window.batches
                ):
                    queue.appendleft(command)
                    break
                part = _next_part(command)
                runnable.append(part)
                op = part.op
                used += op.weight
                spent += op.cost.seconds
                if command.more().next_part < len(command.op.parts):
                    queue.appendleft(command)
                    break
            elif op.step is not None:
                runnable.append(command)
                used += op.weight
                spent += op.cost.seconds
            command.state = RUNNING
            commands.append(command)
        batch.weight, batch.seconds = used, spent

    def _depend(self, command: Command, deps: list[Command]) -> None:
        command.deps = deps
        priority = command.priority
        for dep in deps:
            dep.dependants += 1
            if dep.holds:
                command.holds += 1
                if dep.waiters is None:
                    dep.waiters = [command]
                else:
                    dep.waiters.append(command)
            if dep.priority < priority:
                self.boost([dep], priority)

    def _follow_marker(self, command: Command, marker: Command, deps: list[Command]) -> None:
        if marker.state == PENDING:
            deps.append(marker)
        elif marker.failure is None:
            command.lane.marker = None
        else:
            command.failure = marker.failure

    def _lift_some(self) -> None:
        lifts = self.lifts
        for _ in range(_LIFTS_AT_ONCE):
            if not lifts:
                return
            command = lifts.popleft()
            command.holds -= 1
            if not command.holds and command.state == PENDING:
                self.ready.setdefault(command.priority, deque()).append(command)
                self.release_waiters(command)

    def _catch_up(self) -> None:
        command, self._untracked = self._untracked, None
        assert command is not None
        op = command.op
        track(command, op.writes, op.reads)
        op.users += 1
        for memory in op.memories:
            memory.users += 1

    def _free(self, memory: Memory) -> None:
        self.faults.memories.discard(memory)
        memory.clear()
        self.freed.append(memory)

    def _note_failure(self, command: Command, failure: Failure) -> None:
        command.state = FAILED
        lane = command.lane
        if not failure.is_seen(lane, command.seq):
            first, last = lane.failures.get(failure, (command.seq, command.seq))
            lane.failures[failure] = (min(first, command.seq), max(last, command.seq))
            self.failed.add(lane)


def notify(command: Command) -> None:
    """Calls back whoever waits for a command that has just ended."""
    extra = command.extra
    if extra is not None and extra.callbacks:
        callbacks, extra.callbacks = extra.callbacks, {}
        for callback in list(callbacks):  # one may take itself, or another, out
            callback(command)


def _next_part(command: Command) -> Command:
    """A stand-in, with no place of its own, that carries one part to the driver."""
    extra = command.more()
    part = Command(command.op.parts[extra.next_part], command.data, command.lane)
    if extra.next_part:
        command.level = max(command.level, 1)  # after the part before it
    else:
        command.dependants += 1  # begun, so it can't be withdrawn
    part.level = command.level
    part.deps = (command,)
    extra.next_part += 1
    return part
