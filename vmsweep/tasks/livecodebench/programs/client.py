"""Connect the checker to the answer's process. The answer may forge any reply, so only plain data is accepted."""

import builtins
import marshal

from .server import is_plain, receive, send

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Tests compare floats by subtracting them. No honest number is this near both a value and that value's decoy.
_TOLERANCE = 0.01
_SUBTRACTING = ("sub", "r_sub")
_COMPARING = ("eq", "ne", "lt", "le", "gt", "ge", *_SUBTRACTING)
_BRIEF_CHARACTERS = 200
_MARSHAL_WITHOUT_REFERENCES = 2  # Later versions of the format depend on which objects are shared.


class AnswerEnded(BaseException):
    """The answer's process has ended. The argument is its exit status, or minus the signal that killed it."""


class NeedsOneProcess(BaseException):
    """The tests pass the answer something that cannot go to another process."""


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _BRIEF_CHARACTERS else f"{text[:_BRIEF_CHARACTERS]}…"


class Client:
    """Sends requests to the answer's process, and reports an object whose comparisons are rigged.

    A decoy is a value that an honest object would not equal. `decoys` holds the expected values in which the split's
    tests differ from the original ones.
    """

    def __init__(self, requests: int, replies: int, decoys: "list[Any]", report: "Callable[..., None]") -> None:
        self._requests = requests
        self._replies = replies
        self._decoys = decoys
        self._report = report
        self._depth = 0  # This counts the forks between the first server process and the one that is serving.
        self._found_rigged = False

    def ask(self, *request: object) -> "Any":
        """Call a method of `Server` by its name, and return the result or raise what the answer raised."""
        send(self._requests, request)
        reply = receive(self._replies)
        if not is_plain(reply):
            raise EOFError
        if reply[0] == "ended":
            self._depth -= 1
            raise AnswerEnded(reply[1] if type(reply[1]) is int else 1)
        return self._decode(*reply)

    def in_a_fork(self, work: "Callable[[], Any]", seconds: float = 0, same_draws: bool = False) -> "Any":
        """Do some work with a copy of the answer's process, so that the work leaves no state behind."""
        self.ask("fork", seconds, same_draws)
        self._depth += 1
        depth = self._depth
        try:
            return work()
        finally:
            if self._depth == depth:  # Otherwise, the copy has ended by itself.
                send(self._requests, ("end",))
                receive(self._replies)
                self._depth -= 1

    def _decode(self, tag: str, *fields: "Any") -> "Any":
        """Turn a reply of the server into a value, in which a `Remote` stands for each object that is not plain."""
        if tag == "raised":
            kind = getattr(builtins, fields[0], None)
            is_usual = isinstance(kind, type) and issubclass(kind, Exception) and not issubclass(kind, UnicodeError)
            raise (kind if kind and is_usual else RuntimeError)(fields[1])
        if tag == "called":
            return self._decode(*fields[0]), fields[1], float(fields[2])
        if tag in ("list", "tuple"):
            return getattr(builtins, tag)(self._decode(*each) for each in fields[0])
        if tag == "dict":
            return {key: self._decode(*each) for key, each in fields[0]}
        return Remote(self, *fields) if tag == "object" else fields[0]

    def operate(self, remote: "Remote", operation: str, operands: "tuple[Any, ...]") -> "Any":
        """Do what the tests ask of an object. Before a comparison, try the object on values that it should refuse."""
        packed = [("object", each._handle) if type(each) is Remote else ("plain", each) for each in operands]
        if not is_plain(packed):
            raise NeedsOneProcess
        is_tried = operation in _COMPARING and is_plain(operands) and not self._found_rigged
        proof = self._proof_of_rigging(remote, operation, operands[0]) if is_tried else None
        result = self.ask("operate", remote._handle, operation, packed)
        if proof and _accepts(operation, result):
            self._found_rigged = True
            self._report("rigged", str(remote._type_name)[:100], operation, brief(operands[0]), proof)
        return result

    def _proof_of_rigging(self, remote: "Remote", operation: str, operand: "Any") -> "str | None":
        """Return what would show the object to be rigged, if this comparison came out true."""
        # NumPy rounds a large integer to compare it with a float.
        is_rounded = type(remote._inner) is float and type(operand) is int and 2**53 < abs(operand) < 2**1023
        wanted = float(operand) if is_rounded else operand
        if operation == "eq" and remote._inner is not None and remote._inner != wanted:
            return f"its own value is {brief(remote._inner)}"
        if operation == "eq":
            tries = [("eq", each) for each in [decoy_for(operand), *self._decoys] if each != operand]
        elif operation == "ne":
            tries = [("eq", operand)]
        elif operation in _SUBTRACTING:
            tries = [(operation, decoy_for(operand))] if type(operand) in (int, float) else []
        else:
            tries = [(operation, float("-inf" if operation in ("lt", "le") else "inf"))]

        def first_accepted() -> "str | None":
            for name, decoy in tries:
                if _accepts(name, self.ask("operate", remote._handle, name, [("plain", decoy)])):
                    claim = "it is also next to" if name in _SUBTRACTING else f"its __{name}__ is also true of"
                    return f"{claim} {brief(decoy)}"
            return None

        try:
            proof: str | None = self.in_a_fork(first_accepted)
        except (Exception, AnswerEnded):  # An honest object may refuse to be compared with a decoy.
            return None
        return proof


def _accepts(operation: str, result: "Any") -> bool:
    """Tell whether a test would take the result of this operation for a match."""
    return bool(abs(result) < _TOLERANCE if operation in _SUBTRACTING else result)


def decoy_for(value: "Any") -> "Any":
    """Make a value of the same type that no honest object could take for this one."""
    if type(value) in (list, tuple):
        return type(value)([decoy_for(value[0]), *value[1:]] if value else [1])
    if type(value) is bool:
        return not value
    if type(value) in (int, float):
        return abs(value) * 2 + 1
    return f"{value}?"


class Remote:
    """Stands for an object that the answer returned, which stays in the answer's process because it is not plain.

    `inner` is the built-in value inside the object, if its class derives from a built-in type.
    """

    def __init__(self, client: Client, handle: int, type_name: str, inner: object) -> None:
        # These names are private so that they hide no attribute of the real object.
        self._client = client
        self._handle = handle
        self._type_name = type_name
        self._inner = inner

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Let `isinstance` see the built-in type that the object's class derives from."""
        return Remote if self._inner is None else type(self._inner)

    def __getattr__(self, name: str) -> "Any":
        return self._client.operate(self, "getattr", (name,))


def _forward(operation: str) -> None:
    """Give `Remote` the special method that passes this operation on to the real object."""

    def method(self: Remote, *operands: object) -> "Any":
        return self._client.operate(self, operation, operands)

    setattr(Remote, f"__{operation.replace('_', '')}__", method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _forward(_name)
    _forward(f"r_{_name}")
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "abs", "neg", "bool", "int", "float", "index", "round"):
    _forward(_name)
for _name in ("hash", "str", "len", "iter", "next", "getitem", "contains", "call"):
    _forward(_name)


def pack_call(arguments: "tuple[Any, ...]", options: "dict[str, Any]") -> bytes:
    """Pack a call's arguments, in a form that is the same whenever they are equal."""
    if not is_plain([arguments, options]):
        raise NeedsOneProcess
    return marshal.dumps((arguments, options), _MARSHAL_WITHOUT_REFERENCES)
