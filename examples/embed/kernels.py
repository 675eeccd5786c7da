"""A BERT encoder's six kernels, for every backend.

Activations have a row for each token: sentence after sentence, each padded to the bucket's length.
`ids` has each row's token, or PADDING. A row of padding may hold anything, NaN too, and never
reaches another row. Weights have a row for each output, as in PyTorch.

Buffers may overlap, so a compiler moves no load ahead of a store. The kernels therefore load all
they need before their first store, and wait for memory once and not for each element.
"""

import math
from typing import Any

import numpy as np

import aiogpu
from aiogpu import lang

WIDTH, HEADS, INNER = 384, 12, 1536  # MiniLM's. As constants, they let the short loops unroll.
HEAD = WIDTH // HEADS
LONGEST = 256  # tokens in a sentence
EPSILON = 1e-12
PADDING = -1
GROUP = 128  # work-items, in every kernel

STORE, GELU, ADD = range(3)  # what a product does with its result


def gelu(value: float) -> float:
    return value * (0.5 + 0.5 * math.erf(value * 0.7071067811865476))


PATCH_ROWS, PATCH_COLUMNS = 4, 8
PATCH = PATCH_ROWS * PATCH_COLUMNS
PARTS = GROUP // PATCH


@aiogpu.kernel
def short_product(x: Any, weight: Any, bias: Any, out: Any, then: int) -> None:
    """`x @ weight.T + bias` for few rows, where the time goes in waiting for loads.

    A group takes only a patch of the result, and splits its sums among the work-items. So even 16
    rows make 192 groups or more, and a work-item waits for memory once for each WIDTH terms.
    """
    own, _ = lang.local_index(2)
    across, down = lang.group_index(2)
    top, left = down * PATCH_ROWS, across * PATCH_COLUMNS
    part, cell = own // PATCH, own % PATCH
    row, column = top + cell // PATCH_COLUMNS, left + cell % PATCH_COLUMNS
    offset = bias[column]
    residual = out[row, column] if then == ADD and part == 0 else 0.0
    sums = lang.private((PATCH_ROWS, PATCH_COLUMNS), np.float32)
    inputs = lang.private(PATCH_ROWS, np.float32)
    for start in range(0, x.shape[1], WIDTH):
        for turn in range(WIDTH // GROUP):
            k = start + turn * GROUP + own
            for i in range(PATCH_ROWS):
                inputs[i] = x[top + i, k]
            for j in range(PATCH_COLUMNS):
                factor = weight[left + j, k]
                for i in range(PATCH_ROWS):
                    sums[i, j] = math.fma(inputs[i], factor, sums[i, j])

    shares = lang.shared((PATCH, GROUP + 1), np.float32)  # an odd length spreads it over the banks
    parts = lang.shared((PARTS, PATCH), np.float32)
    for i in range(PATCH_ROWS):
        for j in range(PATCH_COLUMNS):
            shares[i * PATCH_COLUMNS + j, own] = sums[i, j]
    lang.barrier()
    total = 0.0
    for i in range(PATCH):
        total += shares[cell, part * PATCH + i]
    parts[part, cell] = total
    lang.barrier()
    if part == 0:
        total = offset + residual
        for i in range(PARTS):
            total += parts[i, cell]
        out[row, column] = gelu(total) if then == GELU else total


TILE, STEP = 64, 16


@aiogpu.kernel
def tall_product(ids: Any, x: Any, weight: Any, bias: Any, out: Any, then: int) -> None:
    """The same for many rows, where the time goes in arithmetic.

    A group takes a tile of 64 by 64, and each work-item keeps 8 by 4 of it in registers.
    """
    own, _ = lang.local_index(2)
    across, down = lang.group_index(2)
    top, left = down * TILE, across * TILE
    band, lane = own // STEP, own % STEP
    # A tile that starts with padding has nothing else.
    depth = x.shape[1] if ids[top] != PADDING else 0
    # A work-item's columns are 16 apart in `out`, so that a group's stores coalesce. In `weights`
    # they are side by side, so that one instruction can load them.
    first_loaded = left + band // 4 + band % 4 * 16
    inputs = lang.shared((STEP, TILE + 4), np.float32)
    weights = lang.shared((STEP, TILE + 4), np.float32)
    next_inputs, next_weights = lang.private(8, np.float32), lang.private(8, np.float32)
    sums, factors = lang.private((8, 4), np.float32), lang.private(4, np.float32)
    for i in range(8):
        next_inputs[i] = x[top + band + 8 * i, lane]
        next_weights[i] = weight[first_loaded + 2 * i, lane]
    for start in range(0, depth, STEP):
        for i in range(8):
            inputs[lane, band + 8 * i] = next_inputs[i]
            weights[lane, band + 8 * i] = next_weights[i]
        lang.barrier()
        ahead = min(start + STEP, depth - STEP) + lane  # these loads land during the arithmetic
        for i in range(8):
            next_inputs[i] = x[top + band + 8 * i, ahead]
            next_weights[i] = weight[first_loaded + 2 * i, ahead]
        for k in range(STEP):
            for j in range(4):
                factors[j] = weights[k, 4 * lane + j]
            for i in range(8):
                value = inputs[k, 8 * band + i]
                for j in range(4):
                    sums[i, j] = math.fma(value, factors[j], sums[i, j])
        lang.barrier()
    if depth > 0:
        row, column = top + 8 * band, left + lane
        for j in range(4):
            offset = bias[column + 16 * j]
            for i in range(8):
                sums[i, j] += offset
        if then == ADD:
            for i in range(8):
                for j in range(4):
                    sums[i, j] += out[row + i, column + 16 * j]
        for i in range(8):
            for j in range(4):
                out[row + i, column + 16 * j] = gelu(sums[i, j]) if then == GELU else sums[i, j]


BLOCK = 16  # queries in a group, and keys in shared memory at a time
SHARERS = GROUP // BLOCK  # work-items for each query
SLICE = HEAD // SHARERS
SCALE = HEAD**-0.5


def load_block(ids: Any, qkv: Any, block: Any, top: int, left: int, own: int) -> None:
    """One head's part of BLOCK rows, with zeros for padding."""
    lang.barrier()
    for turn in range(BLOCK * HEAD // GROUP):
        row, column = turn * (GROUP // HEAD) + own // HEAD, own % HEAD
        value = qkv[top + row, left + column]
        block[row, column] = value if ids[top + row] != PADDING else 0.0
    lang.barrier()


@aiogpu.kernel
def attend(ids: Any, qkv: Any, out: Any, length: int) -> None:
    """`softmax(q @ k.T * SCALE) @ v`. A group takes one head of BLOCK queries."""
    own, _ = lang.local_index(2)
    head, down = lang.group_index(2)
    top, left = down * BLOCK, head * HEAD
    first = top - top % length  # the sentence's first row
    keys = length if ids[top] != PADDING else 0
    query, lane = own // SHARERS, own % SHARERS
    block = lang.shared((BLOCK, HEAD + 4), np.float32)
    scores = lang.shared((BLOCK, LONGEST + 8), np.float32)
    peaks = lang.shared((BLOCK, SHARERS), np.float32)
    totals = lang.shared((BLOCK, SHARERS), np.float32)

    asked = lang.private(HEAD, np.float32)
    load_block(ids, qkv, block, top, left, own)
    for i in range(HEAD):
        asked[i] = block[query, i] * SCALE
    peak = -math.inf
    for start in range(0, keys, BLOCK):
        load_block(ids, qkv, block, first + start, WIDTH + left, own)
        for turn in range(BLOCK // SHARERS):
            key = turn * SHARERS + lane
            score = 0.0
            for i in range(HEAD):
                score = math.fma(asked[i], block[key, i], score)
            if ids[first + start + key] == PADDING:
                score = -math.inf
            scores[query, start + key] = score
            peak = max(peak, score)
    peaks[query, lane] = peak
    lang.barrier()

    for i in range(SHARERS):
        peak = max(peak, peaks[query, i])
    total = 0.0
    for key in range(lane, keys, SHARERS):
        share = math.exp(scores[query, key] - peak)
        scores[query, key] = share
        total += share
    totals[query, lane] = total

    mixed = lang.private(SLICE, np.float32)
    for start in range(0, keys, BLOCK):
        load_block(ids, qkv, block, first + start, 2 * WIDTH + left, own)
        for key in range(BLOCK):
            share = scores[query, start + key]
            for i in range(SLICE):
                mixed[i] = math.fma(share, block[key, lane * SLICE + i], mixed[i])
    if keys > 0:
        total = 0.0
        for i in range(SHARERS):
            total += totals[query, i]
        for i in range(SLICE):
            out[top + query, left + lane * SLICE + i] = mixed[i] / total


LANES = 32  # work-items for each row that is normalised
HELD = WIDTH // LANES  # the columns of each


def sum_of_lanes(value: float, shares: Any) -> float:
    own = lang.local_index()
    shares[own] = value
    lang.barrier()
    total = 0.0
    for i in range(LANES):
        total += shares[own // LANES * LANES + i]
    return total


def store_normalised(values: Any, scale: Any, shift: Any, out: Any, row: int, lane: int) -> None:
    """Layer normalisation of a row, of which each of LANES work-items holds a part."""
    sums, squares = lang.shared(GROUP, np.float32), lang.shared(GROUP, np.float32)
    scales, shifts = lang.private(HELD, np.float32), lang.private(HELD, np.float32)
    total = 0.0
    for i in range(HELD):
        scales[i], shifts[i] = scale[i * LANES + lane], shift[i * LANES + lane]
        total += values[i]
    mean = sum_of_lanes(total, sums) / WIDTH
    total = 0.0
    for i in range(HELD):
        values[i] -= mean
        total = math.fma(values[i], values[i], total)
    factor = 1 / math.sqrt(sum_of_lanes(total, squares) / WIDTH + EPSILON)
    for i in range(HELD):
        out[row, i * LANES + lane] = math.fma(values[i] * factor, scales[i], shifts[i])


@aiogpu.kernel
def look_up(ids: Any, words: Any, places: Any, scale: Any, shift: Any, x: Any, length: int) -> None:
    """Each token's vector plus its position's, normalised."""
    row, lane = lang.index() // LANES, lang.index() % LANES
    word, place = max(ids[row], 0), row % length
    values = lang.private(HELD, np.float32)
    for i in range(HELD):
        values[i] = words[word, i * LANES + lane] + places[place, i * LANES + lane]
    store_normalised(values, scale, shift, x, row, lane)


@aiogpu.kernel
def normalise(scale: Any, shift: Any, x: Any) -> None:
    row, lane = lang.index() // LANES, lang.index() % LANES
    values = lang.private(HELD, np.float32)
    for i in range(HELD):
        values[i] = x[row, i * LANES + lane]
    store_normalised(values, scale, shift, x, row, lane)


@aiogpu.kernel
def pool(ids: Any, x: Any, out: Any, length: int) -> None:
    """The mean of a sentence's tokens, at unit length. That is also their sum at unit length."""
    own, sentence = lang.local_index(), lang.group_index()
    sums = lang.private(WIDTH // GROUP, np.float32)
    for start in range(sentence * length, (sentence + 1) * length, BLOCK):
        for row in range(BLOCK):
            is_token = ids[start + row] != PADDING
            for i in range(WIDTH // GROUP):
                value = x[start + row, i * GROUP + own]
                sums[i] += value if is_token else 0.0
    squares = lang.shared(GROUP, np.float32)
    total = 0.0
    for i in range(WIDTH // GROUP):
        total = math.fma(sums[i], sums[i], total)
    squares[own] = total
    lang.barrier()
    total = 0.0
    for i in range(GROUP):
        total += squares[i]
    for i in range(WIDTH // GROUP):
        out[sentence, i * GROUP + own] = sums[i] / max(math.sqrt(total), EPSILON)
