"""Makes one program: from the cache where it can, part by part, narrowing down on a fault.

A kernel that is waited for comes first. If its piece is small, that piece goes to the head of the
queue. A large piece is left as it is, as the cache knows it by its contents and it may be half
built. The kernel is then built once more, in a small *excerpt*.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from aiogpu._backends.artifacts import Part
from aiogpu._building.failures import as_error, merge_errors, merge_logs, subject
from aiogpu._building.flows import DaemonExecutor, Flow, Promise, gather
from aiogpu._building.grouping import FEW_KERNELS
from aiogpu._building.keys import digest
from aiogpu._building.message import Message
from aiogpu._building.pool import WorkerLostError
from aiogpu._building.recipes import Piece, Recipe
from aiogpu._building.records import Built, pack_manifest, unpack_built, unpack_manifest
from aiogpu._building.request import Outcome
from aiogpu._building.workshop import Workshop
from aiogpu._errors import BuildError, Error

Kernels = Mapping[str, Any]

_EXCERPT_KERNELS = 4  # when many are wanted at once, so that the first come soon
_EXCERPT_OVERHEAD = 4  # what a program costs by itself, in kernels
_EXCERPT_SHARE = 0.2  # of the whole build, which excerpts may add to it
_UNTOLD_KERNELS = 128  # a guess, for a source whose text does not tell


class Assembly:
    def __init__(
        self,
        shop: Workshop,
        recipe: Recipe,
        split: bool | None,
        threads: DaemonExecutor,
        load: Callable[[Part], Promise[Kernels]],
        deliver: Callable[[Part, Kernels], None],
    ) -> None:
        self._shop, self._recipe, self._split = shop, recipe, split
        self._threads, self._load, self._deliver = threads, load, deliver
        self._lock = threading.Lock()  # parts are made on several threads
        self._delivered: set[str] = set()
        self._made: dict[str, Built] = {}
        self._failures: list[tuple[Piece, Error]] = []
        self._known: set[str] = set()  # the kernels that some piece is expected to hold
        self._spent = 0  # on excerpts, in kernels

    async def run(self) -> Outcome:
        shop, name = self._shop, self._recipe.name
        key = digest("program", self._recipe.key, self._split)
        if await self._from_cache(key):
            shop.log("debug", "build cache hit", source=name, key=key)
        else:
            shop.log("debug", "build cache miss", source=name, key=key)
            await self._from_source()
            if not self._failures:
                shop.put(key, pack_manifest(list(self._made)))
        self._failures.sort(key=lambda failure: failure[0].units)
        errors = [error for _, error in self._failures]
        made = self._made.values()
        logs = [getattr(error, "log", "") for error in errors] + [built.log for built in made]
        return Outcome(
            error=merge_errors(errors) if errors else None,
            log=merge_logs(logs),
            cached=not shop.compiled and not errors,
            failed={
                name: error
                for piece, error in self._failures
                for name in piece.names
                if name not in self._delivered
            },
            warnings=tuple(dict.fromkeys(each for built in made for each in built.warnings)),
        )

    async def _from_cache(self, key: str) -> bool:
        keys = self._shop.get(key, unpack_manifest)
        return keys is not None and all(await gather(self._threads, map(self._reuse, keys)))

    async def _from_source(self) -> None:
        pieces = await self._recipe.pieces(self._shop, self._split)
        await self._make_all(pieces)
        if self._split is None and len(pieces) > 1 and self._only_compile_errors():
            # The user did not ask for a split, so it must not fail what would build whole.
            failures, self._failures = self._failures, []
            (whole,) = await self._recipe.pieces(self._shop, False)
            await self._make(whole, narrow=False)
            if self._failures:
                self._failures = failures
            else:
                self._shop.log("info", "built whole, as a part failed", source=self._recipe.name)

    def _only_compile_errors(self) -> bool:
        return bool(self._failures) and all(
            isinstance(error, BuildError) and error.diagnostics for _, error in self._failures
        )

    async def _make_all(self, pieces: list[Piece]) -> None:
        narrow = self._split is None
        self._known.update(name for piece in pieces for name in piece.names + piece.extra)
        await gather(self._threads, (self._make(p, narrow, i) for i, p in enumerate(pieces)))

    async def _make(self, piece: Piece, narrow: bool, rank: int = 0) -> None:
        if await self._reuse(piece.key):
            return
        try:
            reply = await self._compile(piece, rank)
            self._made[piece.key] = await self._accept(unpack_built(reply))
            self._shop.put(piece.key, reply)
        except Exception as error:
            if not (
                narrow and len(piece.units) > 1 and isinstance(error.__cause__, WorkerLostError)
            ):
                self._failures.append((piece, as_error(error)))
                return
            # Straight to single kernels: halving would wait out the timeout at every level.
            self._shop.log("info", "building kernels one by one", source=self._recipe.name)
            singles = await self._recipe.pieces(self._shop, True)
            await self._make_all([singles[unit] for unit in piece.units])

    async def _compile(self, piece: Piece, rank: int) -> Message:
        urgent: Promise[None] = Promise()
        # Eager, so that what is wanted already gets a worker before the piece does.
        serving = Flow(self._threads, self._serve_demand(piece, urgent), eager=True)
        try:
            what = subject(self._recipe.name, piece.names)
            return await self._shop.compile(piece.request, what, rank, urgent)
        finally:
            serving.cancel()

    async def _serve_demand(self, piece: Piece, urgent: Promise[None]) -> None:
        """Makes excerpts while they pay. After that, the piece itself is urgent."""
        own = {*piece.names, *piece.extra}
        while True:
            names, more = self._shop.demand.read(None if 0 in piece.units else own)
            wanted = [
                name
                for name in names
                # A kernel that the text does not tell of is in the first piece, if in any.
                if (name in own or name not in self._known) and name not in self._delivered
            ]
            if not wanted:
                await more
            elif not (chosen := self._choose(wanted, own)) or not await self._excerpt(
                piece, chosen
            ):
                urgent.resolve(None)
                return

    def _choose(self, wanted: list[str], own: set[str]) -> list[str]:
        """The kernels for the next excerpt, if one is worth its cost."""
        size = len(own) if own.issuperset(wanted) else max(len(own), _UNTOLD_KERNELS)
        if self._split is False or size <= FEW_KERNELS:
            return []
        if 2 * len(wanted) > size and self._spent:
            return []
        with self._lock:
            if self._spent >= _EXCERPT_SHARE * max(size, len(self._known)):
                return []
            chosen = wanted if len(wanted) <= FEW_KERNELS else wanted[:_EXCERPT_KERNELS]
            self._spent += _EXCERPT_OVERHEAD + len(chosen)
        return chosen

    async def _excerpt(self, piece: Piece, names: Sequence[str]) -> bool:
        """Whether it gave them all. What goes wrong is for the piece itself to report."""
        shop, key = self._shop, digest("excerpt", self._recipe.key, sorted(names))
        # Cached, for a process that ends before its build does.
        if await self._load_cached(key) is None:
            if (request := self._recipe.excerpt(shop, piece, names)) is None:
                return False
            try:
                reply = await shop.compile(request, subject(self._recipe.name, names))
                await self._accept(unpack_built(reply))
            except Exception as error:
                shop.log("debug", "no excerpt", source=self._recipe.name, reason=str(error))
                return False
            shop.put(key, reply)
        return self._delivered.issuperset(names)

    async def _reuse(self, key: str) -> bool:
        if key not in self._made and (built := await self._load_cached(key)) is not None:
            self._made[key] = built
        return key in self._made

    async def _load_cached(self, key: str) -> Built | None:
        if (built := self._shop.get(key, unpack_built)) is None:
            return None
        try:
            return await self._accept(built)
        except Exception as error:
            self._shop.log("warning", "cached part did not load", key=key, reason=str(error))
            self._shop.cache.drop(key)
            return None

    async def _accept(self, built: Built) -> Built:
        # A kernel that is called or included by others is in several parts. The first counts.
        new = tuple(each for each in built.part.signatures if each.name not in self._delivered)
        if new:
            part = replace(built.part, signatures=new)
            loaded = await self._load(part)
            with self._lock:
                kernels = {name: loaded[name] for name in loaded if name not in self._delivered}
                self._delivered.update(kernels)
                if kernels:  # under the lock, lest the build end between the two
                    self._deliver(part, kernels)
        return built
