"""Pipes as users would write them."""

import fastrl_lite.datapipes as dp
from fastrl_lite import Stage


class Delay(Stage):
    """Says nothing about its state, or about workers."""

    def __init__(self, source):
        super().__init__(source)
        self.held = []

    def push(self, item):
        released, self.held = self.held, [item]
        return released

    def flush(self):
        released, self.held = self.held, []
        return released


class CarefulDelay(Delay):
    def state_dict(self):
        return {"items": self.held}

    def load_state_dict(self, state):
        self.held = state["items"]

    def keep_share(self, shard):
        self.held = shard.keep(self.held)


class Passing(dp.iter.IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


class Stateless(Passing):
    """Says that it holds nothing."""

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Counting(Passing):
    """Counts what it passes on."""

    count = 0

    def __iter__(self):
        for item in self.source:
            self.count += 1
            yield item

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Lagging(Passing):
    """Holds two items in an attribute."""

    def __init__(self, source):
        self.source, self.held = source, []

    def __iter__(self):
        for item in self.source:
            self.held.append(item)
            if len(self.held) > 2:
                yield self.held.pop(0)
        while self.held:
            yield self.held.pop(0)

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]
