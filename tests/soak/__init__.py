"""Mixed faults against writers, samplers, savers and envs in processes.

No row may be torn, and none lost that the manual promises.

`make soak` runs `__main__.py`, and `tests/test_soak.py` a short form.
"""
