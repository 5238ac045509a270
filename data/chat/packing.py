"""Packs whole conversations into rows of one length."""

from bisect import bisect_left, insort
from collections import defaultdict

import numpy as np


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each item. Longest first, each goes to the fullest row that has room for it."""
    rows, count = np.empty(len(lengths), np.int64), 0
    rooms: list[int] = []  # the amounts of room that some row has, in order
    rows_with: dict[int, list[int]] = defaultdict(list)
    for item in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[item])
        at = bisect_left(rooms, length)
        if at == len(rooms):
            row, room, count = count, capacity, count + 1
        else:
            room = rooms[at]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[at]
        rows[item], room = row, room - length
        if not rows_with[room]:
            insort(rooms, room)
        rows_with[room].append(row)
    return rows
