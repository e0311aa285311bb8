"""What goes first, and when to try again."""

import enum


class Priority(enum.IntEnum):
    NOTIFIED = 0
    REPAIR = 1
    SYNC = 2
    BACKGROUND = 3
