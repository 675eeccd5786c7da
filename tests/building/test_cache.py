import errno
import hashlib
import os
import subprocess
import sys

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from aiogpu._backends.artifacts import Part
from aiogpu._building import cache as cache_module
from aiogpu._building.cache import (
    Cache,
    cache_directory,
    cache_info,
    clear_cache,
    parse_size,
    seal,
    unseal,
)
from aiogpu._building.message import MalformedError, Message, decode
from aiogpu._building.records import Built, pack_built, unpack_built
from aiogpu._languages.signature import Parameter, Signature, StructMember, Type

FLOAT = Type("scalar", "float", 4, "f4")
VECTOR = Type("array", "float3", 16, element=FLOAT, count=3, stride=4)
STRUCT = Type(
    "struct", "Body", 32, members=(StructMember("mass", 0, FLOAT), StructMember("at", 16, VECTOR))
)
PARAMETERS = (
    Parameter("bodies", "buffer", STRUCT, True, 1, 2, aliases=(FLOAT, VECTOR), min_size=16),
    Parameter("dt", "value", FLOAT, offset=4),
)
BUILT = Built(
    Part(
        (Signature("step", PARAMETERS, (8, 4, 1), 8, "", True), Signature("idle", ())),
        bytes(range(256)),
        "-w",
        ((3, b"\1\0\0\0"),),
        b"pipelines",
    ),
    "warning: é \udcff",
    ("repaired",),
)
quick = settings(max_examples=200, deadline=None, database=None)


class Events(list):
    def __call__(self, level, event, **fields):
        self.append((level, event))


def key(name):
    return hashlib.sha256(str(name).encode()).hexdigest()


def blob(message):
    return message.blobs[0]


@pytest.fixture
def log():
    return Events()


@pytest.fixture(autouse=True)
def default_limit(monkeypatch):
    monkeypatch.delenv("AIOGPU_CACHE_SIZE", raising=False)


def test_a_part_comes_back_as_it_went_in(tmp_path, log):
    Cache(str(tmp_path / "new é")).put(key(1), pack_built(BUILT), log)
    assert Cache(str(tmp_path / "new é")).get(key(1), unpack_built, log) == BUILT
    assert Cache(str(tmp_path / "new é")).get(key(2), unpack_built, log) is None
    assert log == []


def test_nested_types_are_stored_once():
    nested = FLOAT
    for depth in range(60):
        nested = Type(
            "struct",
            f"E{depth}",
            0,
            members=(StructMember("a", 0, nested), StructMember("b", 0, nested)),
        )
    part = Part((Signature("k", (Parameter("e", "value", nested),)),), b"")
    data = pack_built(Built(part)).encode()
    assert len(data) < 10_000
    assert unpack_built(decode(data)).part.signatures[0].parameters[0].type.name == "E59"


@seed(1)
@quick
@given(st.data())
def test_any_change_to_an_entry_is_noticed(data):
    entry = seal(key(1), pack_built(BUILT).encode())
    start = data.draw(st.integers(0, len(entry)))
    end = data.draw(st.integers(start, len(entry)))
    changed = entry[:start] + data.draw(st.binary(max_size=8)) + entry[end:]
    if changed == entry:
        assert unpack_built(unseal(key(1), changed)) == BUILT
    else:
        with pytest.raises(MalformedError):
            unseal(key(1), changed)


@seed(2)
@quick
@given(st.data())
def test_a_wrong_body_with_a_right_checksum_gives_a_part_or_our_error(data):
    body = bytearray(pack_built(BUILT).encode())
    for _ in range(data.draw(st.integers(1, 3))):
        position = data.draw(st.integers(0, len(body) - 1))
        body[position] = data.draw(st.sampled_from(b'\0\xff09-[]{}",a'))
    try:
        built = unpack_built(unseal(key(1), seal(key(1), bytes(body))))
    except MalformedError:
        return
    assert all(isinstance(p.type, Type) for s in built.part.signatures for p in s.parameters)


@seed(3)
@quick
@given(st.dictionaries(st.text(), st.text() | st.integers()), st.lists(st.binary()).map(tuple))
def test_messages_round_trip(fields, blobs):
    assert decode(Message(fields, blobs).encode()) == Message(fields, blobs)


@pytest.mark.parametrize("damage", ["empty", "cut", "renamed", "other kind"])
def test_a_damaged_entry_is_a_miss_and_is_dropped(tmp_path, log, damage):
    whole = pack_built(BUILT).encode()
    path = tmp_path / f"{key(1)}.aiogpu"
    path.write_bytes(
        {
            "empty": b"",
            "cut": seal(key(1), whole)[:-1],
            "renamed": seal(key(2), whole),
            "other kind": seal(key(1), Message({}).encode()),
        }[damage]
    )
    assert Cache(str(tmp_path)).get(key(1), unpack_built, log) is None
    assert log == [("warning", "damaged cache entry dropped")]
    assert not path.exists()


def test_the_entries_unused_for_longest_go_at_the_limit(tmp_path, log, monkeypatch):
    monkeypatch.setenv("AIOGPU_CACHE_SIZE", "200k")
    cache = Cache(str(tmp_path))
    for i in range(40):
        cache.put(key(i), Message({}, (bytes(20_000),)), log)
        os.utime(tmp_path / f"{key(i)}.aiogpu", (i, i))
        assert cache.get(key(0), blob, log) is not None
        assert cache_info(tmp_path).size <= 200 * 1024
    assert cache_info(tmp_path).entries >= 7
    assert cache.get(key(39), blob, log) is not None
    assert cache.get(key(1), blob, log) is None


def test_the_limit_holds_when_the_tally_is_lost(tmp_path, log, monkeypatch):
    for i in range(20):
        Cache(str(tmp_path)).put(key(i), Message({}, (bytes(20_000),)), log)
    (tmp_path / "tally.aiogpu").unlink()
    monkeypatch.setenv("AIOGPU_CACHE_SIZE", "100k")
    Cache(str(tmp_path)).put(key(20), Message({}), log)
    assert 0 < cache_info(tmp_path).size <= 100 * 1024


def test_a_limit_of_zero_turns_the_cache_off(tmp_path, log, monkeypatch):
    monkeypatch.setenv("AIOGPU_CACHE_SIZE", "0")
    Cache(str(tmp_path)).put(key(1), Message({}), log)
    assert list(tmp_path.iterdir()) == []


def test_sizes(tmp_path, log, monkeypatch):
    spellings = ["1024", "1k", " 1 KiB", "1.5G", "-1", "lots", ""]
    assert [parse_size(text) for text in spellings] == [1024] * 3 + [3 << 29] + [None] * 3
    monkeypatch.setenv("AIOGPU_CACHE_SIZE", "lots")
    Cache(str(tmp_path)).put(key(1), Message({}), log)
    assert cache_info(tmp_path).entries == 1
    assert [level for level, _ in log] == ["warning"]


def test_a_full_disk_warns_once_and_leaves_nothing(tmp_path, log, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache_module.os, "replace", full)
    cache = Cache(str(tmp_path))
    for i in range(2):
        cache.put(key(i), Message({}), log)
    assert log == [("warning", "cache not written"), ("debug", "cache not written")]
    assert list(tmp_path.iterdir()) == []


def test_clear_deletes_only_our_entries(tmp_path, log):
    theirs = {tmp_path / name for name in ("notes.txt", key(1), "mine.aiogpu")}
    for path in theirs:
        path.write_text("keep")
    for i in range(3):
        Cache(str(tmp_path)).put(key(i), Message({}), log)
    before = cache_info(tmp_path)
    assert before.entries == 3
    assert clear_cache(tmp_path) == before
    assert set(tmp_path.iterdir()) == theirs
    assert clear_cache(tmp_path / "absent").entries == 0


def test_which_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOGPU_CACHE_DIR", str(tmp_path / "a"))
    assert cache_directory() == str(tmp_path / "a")
    assert cache_directory(tmp_path / "b") == str(tmp_path / "b")
    monkeypatch.delenv("AIOGPU_CACHE_DIR")
    assert "aiogpu" in cache_directory()


SHARER = """
import hashlib, random, sys
from aiogpu._building.cache import Cache
from aiogpu._building.message import Message

cache, hits = Cache(sys.argv[1]), 0
def log(level, event, **fields):
    sys.exit(f"{event}: {fields}")
print("ready", flush=True)
sys.stdin.read()
for i in random.Random(sys.argv[2]).choices(range(30), k=600):
    key, value = hashlib.sha256(bytes([i])).hexdigest(), bytes([i]) * 30_000
    found = cache.get(key, lambda message: message.blobs[0], log)
    assert found in (None, value)
    hits += found is not None
    cache.put(key, Message({}, (value,)), log)
assert hits
"""


def test_many_processes_never_see_half_an_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOGPU_CACHE_SIZE", "400k")
    sharers = [
        subprocess.Popen(
            [sys.executable, "-c", SHARER, tmp_path, str(i)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for i in range(3)
    ]
    for sharer in sharers:
        with sharer.stdout:
            sharer.stdout.readline()
    for sharer in sharers:
        sharer.stdin.close()
    assert [sharer.wait() for sharer in sharers] == [0, 0, 0]
    assert cache_info(tmp_path).size < 600 * 1024
