"""Parse the reward files that a Harbor verifier writes. Every function here is pure."""

import json
import math
import re

JSON = "reward.json"
TEXT = "reward.txt"
FILES = (JSON, TEXT)
MAX_BYTES = 1 << 16


def read(as_json: bytes | None, as_text: bytes | None) -> tuple[float, dict[str, float]]:
    """Return the main reward and all the named rewards, given the contents of the two files.

    As in Harbor, reward.json wins over reward.txt. If there is no reward, raise `ValueError` with the reason.
    """
    if as_json is not None:
        named = _parse_named_rewards(as_json)
        return main_reward(named), named
    if as_text is None:
        raise ValueError("the verifier wrote no reward")
    try:
        return _finite(float(as_text)), {}
    except ValueError:
        raise ValueError(f"reward.txt holds {as_text[:60].decode(errors='replace')!r}, not a number") from None


def main_reward(named: dict[str, float]) -> float:
    """Return the reward that is named `reward`, or else the first one."""
    return named.get("reward", next(iter(named.values())))


def is_json_in_doubt(as_json: bytes | None, as_text: bytes | None, tests: str) -> bool:
    """Tell whether a reward.json raises the reward although the text of the tests does not show that they write one.

    The code under test could have written such a file.
    """
    if _reward_or_zero(as_json, None) <= max(_reward_or_zero(None, as_text), 0) or _mentions(tests, JSON):
        return False
    return as_text is not None or _mentions(tests, TEXT)


def _reward_or_zero(as_json: bytes | None, as_text: bytes | None) -> float:
    try:
        return read(as_json, as_text)[0]
    except ValueError:
        return 0


def _mentions(tests: str, name: str) -> bool:
    """Tell whether the tests name a file anywhere but in a comment or in a command that removes it."""
    return name in re.sub(r"(^|\s)#.*|\brm [^;&|\n]*", "", tests)


def _parse_named_rewards(data: bytes) -> dict[str, float]:
    try:
        values = json.loads(data)
        if isinstance(values, dict) and values and all(isinstance(each, int | float) for each in values.values()):
            return {name: _finite(float(value)) for name, value in values.items()}
    except (ValueError, OverflowError, RecursionError):
        pass
    raise ValueError("reward.json is not an object of finite numbers")


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError
    return value
