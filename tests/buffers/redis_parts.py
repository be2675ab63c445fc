"""What the tests of Redis buffers share."""

from contextlib import contextmanager

import numpy as np
import pytest
import redis

from fastrl_lite import StepBatch

# Goes before a script, and refuses its writes from one on. It counts over all scripts, in a key of the test's own.
_REFUSING = """
local real = redis
local writes = {HSET=1, HDEL=1, SET=1, DEL=1, UNLINK=1, RENAME=1, PERSIST=1, RPUSH=1, LTRIM=1}
local function call(command, ...)
  if writes[command] and real.call('DECR', 'writes-left') < 0 then error('Out of memory') end
  return real.call(command, ...)
end
local redis = {call = call, pcall = function(...) pcall(call, ...) end, error_reply = real.error_reply}
"""


def client(server, **options):
    return redis.Redis("127.0.0.1", server.port, **options)


def name_of(url):
    return url.partition("name=")[2]


def rows(start, stop, width=4):
    return StepBatch({"i": np.arange(start, stop), "wide": np.arange(start, stop)[:, None].repeat(width, 1)})


@contextmanager
def around_scripts(wrapper):
    """`wrapper(send, script)` is called in place of sending each script."""
    evaluate = redis.Redis.eval

    def wrapped(self, script, *arguments):
        return wrapper(lambda text: evaluate(self, text, *arguments), script)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(redis.Redis, "eval", wrapped)
        yield


@contextmanager
def cut_short(server, after_writes):
    """Gives a function that tells whether any write was refused."""
    client(server).set("writes-left", after_writes)
    with around_scripts(lambda send, script: send(_REFUSING + script)):
        yield lambda: int(client(server).get("writes-left")) < 0


@contextmanager
def before_each_read(action):
    """`action` is called before each round trip that reads rows, but for those that it makes itself."""
    execute, is_acting = redis.client.Pipeline.execute, []

    def wrapped(self):
        if not is_acting and self.command_stack[0][0][0] == "HMGET":
            is_acting.append(True)
            action()
            is_acting.clear()
        return execute(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(redis.client.Pipeline, "execute", wrapped)
        yield
