"""A loop whose clock jumps from one event to the next."""

import functools

from l3agent.loop import Loop, Timer


class NothingYet(Exception):
    """Raised by a long poll that has no news. Its work is run again by `wake_polls`."""


class SimulatedLoop(Loop):
    """Work runs at once, but its result arrives only after the time that it says it took."""

    def __init__(self, chance, time=0.0):
        super().__init__(chance)
        self.time, self.advance = time, lambda: None
        # Set while work runs: the time that it has taken so far.
        self.taken = None
        self._polls = []

    def now(self):
        return self.time + (self.taken or 0)

    wall_time = now

    def take(self, seconds):
        assert self.taken is not None, "the loop itself must do no I/O"
        self.taken += seconds

    def after(self, delay, callback):
        Timer(self, callback).start(delay)

    def post(self, callback):
        self.after(0, callback)

    def submit(self, work, done, failed):
        self.post(functools.partial(self._work, work, done, failed))

    def _work(self, work, done, failed):
        self.taken = 0
        try:
            self.post(functools.partial(done, work()))
        except NothingYet:
            self._polls.append((work, done, failed))
        except AssertionError:
            raise
        except Exception as error:
            self.post(functools.partial(failed, error))
        finally:
            self.taken = None

    def wake_polls(self):
        while self._polls:
            self.submit(*self._polls.pop())

    def run_for(self, seconds):
        end = self.time + seconds
        self.advance()
        while (due := self.next_timer()) is not None and due <= end:
            self.time = max(self.time, due)
            for callback in self.due_timers():
                callback()
            self.advance()
        self.time = end
