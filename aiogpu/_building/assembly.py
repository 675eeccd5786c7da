"""Makes one program: from the cache where it can, part by part, narrowing down on a fault."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from aiogpu._backends.artifacts import Part
from aiogpu._building.failures import as_error, merge_errors, merge_logs, subject
from aiogpu._building.flows import Promise, Threads, gather
from aiogpu._building.keys import digest
from aiogpu._building.pool import WorkerLostError
from aiogpu._building.recipes import Piece, Recipe
from aiogpu._building.records import Built, pack_manifest, unpack_built, unpack_manifest
from aiogpu._building.request import Outcome
from aiogpu._building.workshop import Workshop
from aiogpu._errors import BuildError, Error

Kernels = Mapping[str, Any]


class Assembly:
    def __init__(
        self,
        shop: Workshop,
        recipe: Recipe,
        split: bool | None,
        threads: Threads,
        load: Callable[[Part], Promise[Kernels]],
        deliver: Callable[[Part, Kernels], None],
    ) -> None:
        self._shop, self._recipe, self._split = shop, recipe, split
        self._threads, self._load, self._deliver = threads, load, deliver
        self._lock = threading.Lock()  # parts are made on several threads
        self._delivered: set[str] = set()
        self._made: dict[str, Built] = {}
        self._failures: list[tuple[Piece, Error]] = []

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
        await gather(self._threads, (self._make(p, narrow, i) for i, p in enumerate(pieces)))

    async def _make(self, piece: Piece, narrow: bool, rank: int = 0) -> None:
        if await self._reuse(piece.key):
            return
        try:
            what = subject(self._recipe.name, piece.names)
            reply = await self._shop.compile(piece.request, what, rank)
            await self._accept(piece.key, unpack_built(reply))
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

    async def _reuse(self, key: str) -> bool:
        if key in self._made:
            return True
        if (built := self._shop.get(key, unpack_built)) is None:
            return False
        try:
            await self._accept(key, built)
        except Exception as error:
            self._shop.log("warning", "cached part did not load", key=key, reason=str(error))
            self._shop.cache.drop(key)
            return False
        return True

    async def _accept(self, key: str, built: Built) -> None:
        # A kernel that is called or included by others is in several parts. The first counts.
        new = tuple(each for each in built.part.signatures if each.name not in self._delivered)
        if new:
            part = replace(built.part, signatures=new)
            loaded = await self._load(part)
            with self._lock:
                kernels = {name: loaded[name] for name in loaded if name not in self._delivered}
                self._delivered.update(kernels)
            if kernels:
                self._deliver(part, kernels)
        self._made[key] = built
