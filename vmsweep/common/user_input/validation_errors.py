"""Say in plain words why pydantic refused a value."""

from pydantic_core import ErrorDetails

_LIST = "it must be one value, or a list such as [a, b]"
_MAPPING = "it must be a mapping, with a `name: value` on each line"
_WHOLE_NUMBER = "it must be a whole number"
_NUMBER = "it must be a number, with a decimal point and no unit or commas"
_SWITCH = "it must be true or false"
_BY_TYPE = {
    "string_type": "it must be text. Put it in quotes if it is empty, holds a colon, or begins with a bracket",
    "string_too_short": "it must not be empty",
    "too_short": "it must not be empty",
    "too_long": "it may have at most {max_length:,} entries",
    "list_type": _LIST,
    "is_instance_of": _LIST,
    "sequence_str": _LIST,
    "dict_type": _MAPPING,
    "dataclass_type": _MAPPING,
    "model_type": _MAPPING,
    "int_type": _WHOLE_NUMBER,
    "int_parsing": _WHOLE_NUMBER,
    "int_parsing_size": "it has too many digits",
    "int_from_float": _WHOLE_NUMBER,
    "float_type": _NUMBER,
    "float_parsing": _NUMBER,
    "finite_number": "it must be a finite number",
    "bool_type": _SWITCH,
    "bool_parsing": _SWITCH,
}


def cause(problem: ErrorDetails) -> str:
    """Return a clause such as "it must be a whole number", with no full stop."""
    if problem["type"] in _BY_TYPE:
        return _BY_TYPE[problem["type"]].format(**problem.get("ctx", {}))
    text = problem["msg"].removeprefix("Value error, ")
    return text.replace("Input should", "it must", 1).replace("String should", "it must", 1)
