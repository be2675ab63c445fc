"""Explaining the errors of an env that was written for the old Gym API.

They are recognised by Python's own words, since a wrapper or a vector env usually unpacks the result before we see it.
"""

import re

_OLD_STEP = re.compile(r"not enough values to unpack \(expected 5, got 4\)")
_OLD_RESET = re.compile(
    r"values to unpack \(expected 2\b|cannot unpack non-iterable|iteration over a 0-d"
    r"|reset\(\) got an unexpected keyword argument '(seed|options)'"
)
_ADVICE = "Update it, or wrap an env of the old Gym API in shimmy.GymV21CompatibilityV0."


def explain_old_step(env: object, error: Exception) -> None:
    """Raise a clearer error, if this one came from a `step` that returned four values."""
    if _OLD_STEP.search(str(error)):
        raise ValueError(
            f"the step of {env} seems to return four values, but must return "
            f"(observation, reward, terminated, truncated, info). {_ADVICE}"
        ) from error


def explain_old_reset(env: object, error: Exception) -> None:
    """Raise a clearer error, if this one came from a `reset` that takes no seed or returns no info."""
    if _OLD_RESET.search(str(error)):
        raise old_reset_error(env) from error


def old_reset_error(env: object) -> ValueError:
    return ValueError(f"the reset of {env} must take seed and options, and return (observation, info). {_ADVICE}")
