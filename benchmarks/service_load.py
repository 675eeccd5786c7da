"""The clients of benchmarks.service. A lean HTTP client, so that the server is what is measured."""

import asyncio
import itertools
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field

import numpy as np
import uvloop

from benchmarks import mixing

CONNECTIONS = 128  # also the number of requests that the server admits at once
PASSES = 3
LEAD = 0.15  # seconds of load before each measured stretch
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
Case = tuple[bytes, Callable[[bytes], bool]]  # a request, and whether an answer to it is right


class Connection:
    @classmethod
    async def open(cls, port: int) -> "Connection":
        self = cls()
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", port)
        return self

    async def ask(self, request: bytes) -> tuple[int, bytes]:
        self._writer.write(request)
        head = await self._reader.readuntil(b"\r\n\r\n")
        return int(head[9:12]), await self._reader.readexactly(int(_LENGTH.findall(head)[0]))

    def close(self) -> None:
        self._writer.close()


def request(method: str, path: str, body: bytes = b"") -> bytes:
    head = f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


@dataclass(frozen=True)
class Order:
    """What one process is to send. Times are `time.monotonic`, which processes share."""

    port: int
    way: str
    rounds: int
    connections: int
    start: float  # of the measured time; sending begins sooner
    end: float
    rate: float | None = None  # requests a second, whatever is answered. None: one after another
    lead: float = LEAD

    def cases(self) -> list[Case]:
        """No two in flight are alike, so a mix-up shows."""
        shape = (2 * self.connections + 1, mixing.TILE)
        answers = inputs = np.random.default_rng(os.getpid()).integers(0, 2**32, shape, "u4")
        for _ in range(0 if self.way == "ceiling" else PASSES):
            answers = mixing.expected(answers, self.rounds)
        path = f"/run/{self.way}/{self.rounds}"
        return [
            (request("POST", path, words.tobytes()), answer.tobytes().__eq__)
            for words, answer in zip(inputs, answers, strict=True)
        ]


@dataclass
class Tally:
    """Of the measured time, except that `wrong` counts every answer."""

    latencies: list[float] = field(default_factory=list)  # of right answers
    refused: int = 0
    wrong: int = 0
    unsent: int = 0  # were due while every connection was busy


async def run_in(clients: Executor, processes: int, order: Order) -> Tally:
    """The sum of what each process found. A wrong answer is an error."""
    submit = asyncio.get_running_loop().run_in_executor
    total = Tally()
    for part in await asyncio.gather(*(submit(clients, run, order) for _ in range(processes))):
        if part.wrong:
            raise AssertionError(f"{order.way} gave {part.wrong} wrong answers")
        total.latencies += part.latencies
        total.refused += part.refused
        total.unsent += part.unsent
    return total


def run(order: Order) -> Tally:
    return uvloop.run(asyncio.wait_for(_run(order), order.end - time.monotonic() + 30))


async def _run(order: Order) -> Tally:
    tally, cases = Tally(), itertools.cycle(order.cases())
    idle = [await Connection.open(order.port) for _ in range(order.connections)]
    # A busy server accepts one connection a turn, and that wait is no request's latency.
    await asyncio.gather(*(connection.ask(request("GET", "/none")) for connection in idle))
    await asyncio.sleep(order.start - order.lead - time.monotonic())

    async def one(connection: Connection) -> None:
        (question, is_right), sent = next(cases), time.monotonic()
        status, answer = await connection.ask(question)
        now = time.monotonic()
        if status == 503 and order.rate is not None:
            tally.refused += order.start <= now < order.end
        elif status != 200 or not is_right(answer):
            tally.wrong += 1
        elif order.start <= now < order.end:
            tally.latencies.append(now - sent)
        idle.append(connection)

    async def one_after_another() -> None:
        while time.monotonic() < order.end:
            await one(idle.pop())

    async with asyncio.TaskGroup() as group:
        if order.rate is None:
            for _ in range(order.connections):
                group.create_task(one_after_another())
        else:
            due = time.monotonic()
            while (now := time.monotonic()) < order.end:
                while due <= now:
                    due += 1 / order.rate
                    if idle:
                        group.create_task(one(idle.pop()))
                    else:
                        tally.unsent += now >= order.start
                await asyncio.sleep(0.001)
    for connection in idle:
        connection.close()
    return tally
