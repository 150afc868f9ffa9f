"""Hold an answer during grading, and call it when the checker asks. This process never sees the tests.

A request is a tuple that starts with the name of a method of `Server`. Every request gets one reply, which is a tuple
that starts with a tag that `Client` understands.
"""

import _operator
import _signal  # type: ignore[import-not-found]
import _thread
import builtins
import marshal
import os
import sys
import time

from .loading import raised_in

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

MAX_MESSAGE_BYTES = 256 << 20
_LENGTH_BYTES = 8  # Each message starts with its length.
_READ_BYTES = 1 << 16
_ATOMS = {type(None), bool, int, float, complex, str, bytes}


def send(pipe: int, message: "Any") -> None:
    data = marshal.dumps(message)
    with open(pipe, "wb", closefd=False) as file:
        file.write(len(data).to_bytes(_LENGTH_BYTES, "big") + data)


def receive(pipe: int) -> "Any":
    """Read one message and not a byte more, since other processes take turns at the same pipe."""

    def read(size: int) -> bytearray:
        if size > MAX_MESSAGE_BYTES:
            raise EOFError
        data = bytearray()
        while len(data) < size:
            part = os.read(pipe, min(size - len(data), _READ_BYTES))
            if not part:
                raise EOFError
            data += part
        return data

    length = int.from_bytes(read(_LENGTH_BYTES), "big")
    return marshal.loads(read(length))


def is_plain(value: "Any") -> bool:
    """Tell whether a value is made of built-in types alone, so that it brings no behaviour of its own."""
    if type(value) is dict:
        return all(map(is_plain, value)) and all(map(is_plain, value.values()))
    if type(value) in (list, tuple, set, frozenset):
        return set(map(type, value)) <= _ATOMS or all(map(is_plain, value))
    return type(value) in _ATOMS


class Server:
    """Answers the checker's requests. `namespace` holds the globals of `__main__`, with what the stub defines."""

    def __init__(self, requests: int, replies: int, namespace: "dict[str, Any]") -> None:
        self._requests = requests
        self._replies = replies
        self._namespace = namespace
        # These results are not plain data, so they stay here. An object's handle is its index.
        self._objects: list[Any] = []

    def serve(self) -> "NoReturn":
        while True:
            try:
                name, *arguments = receive(self._requests)
            except EOFError:
                os._exit(1)
            try:
                reply = getattr(self, name)(*arguments)
            except SystemExit as ending:
                self.end(0 if ending.code in (0, None) else 1)
            except BaseException as error:
                built_in = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                reply = "raised", built_in.__name__, f"{type(error).__name__}: {error}"[:1000]
            send(self._replies, reply)

    def fork(self, seconds: float, same_draws: bool) -> "tuple[Any, ...]":
        """Let a copy of this process serve until it ends, or until `seconds` have passed if that is not 0.

        Python seeds `random` anew in a copy. With `same_draws`, the copy keeps the seed that the answer may have set.
        """
        random: Any = sys.modules.get("random")
        state = random.getstate() if same_draws and hasattr(random, "getstate") else None
        if child := os.fork():
            status = os.waitpid(child, 0)[1]
            return "ended", os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status)
        if state:
            random.setstate(state)
        return self.end_after(seconds)

    def end_after(self, seconds: float) -> "tuple[Any, ...]":
        """Have this process killed when `seconds` have passed, or never if that is 0."""
        _signal.setitimer(_signal.ITIMER_REAL, seconds)
        return "plain", None

    def end(self, status: int = 0) -> "NoReturn":
        try:
            sys.stdout.flush()
        finally:
            os._exit(status)

    def load(self, name: str, source: "str | None", demos: "list[int]", folder: "str | None") -> "tuple[Any, ...]":
        """Load the answer, and reply whether that left threads running, which a fork would lose.

        With `folder`, the answer is the module `func` there, and `source` takes the place of its file if it is given.
        """
        namespace = self._namespace
        if folder:
            import site

            os.chdir(folder)
            sys.path.insert(0, folder)
            sys.path_importer_cache.clear()
            site.main()  # The submission may have installed packages.
            module = __import__("func") if source is None else sys.modules.setdefault("func", type(sys)("func"))
            namespace = vars(module)
            namespace.setdefault("__file__", f"{folder}/func.py")
        namespace.setdefault("check", lambda *arguments: None)  # An honest answer may call `check` itself.
        try:
            exec(compile(source or "", namespace["__file__"], "exec"), namespace)
        except BaseException as error:
            if not raised_in(error, demos):
                raise
        self._function = namespace[name]
        return "plain", _thread._count() > 0

    def call(self, packed: bytes) -> "tuple[Any, ...]":
        """Call the answer. The reply also has the arguments, if the answer changed them, and the processor time."""
        arguments, options = marshal.loads(packed)
        began = time.process_time()
        result = self._encode(self._function(*arguments, **options))
        cpu_seconds = time.process_time() - began
        changed = is_plain(arguments) and arguments != marshal.loads(packed)[0]
        return "called", result, arguments if changed else None, cpu_seconds

    def operate(self, handle: int, operation: str, operands: "list[tuple[str, Any]]") -> "tuple[Any, ...]":
        """Apply an operator or a built-in function to an object. A leading `r_` swaps its two operands."""
        is_swapped = operation.startswith("r_")
        name = operation[len("r_") :] if is_swapped else operation
        values = [self._objects[handle], *(self._objects[each] if tag == "object" else each for tag, each in operands)]
        if name == "call":
            return self._encode(values[0](*values[1:]))
        function = getattr(_operator, name, None) or getattr(builtins, name)
        if is_swapped:
            values.reverse()
        return self._encode(function(*values))

    def _encode(self, value: "Any") -> "tuple[Any, ...]":
        """Send plain data as it is. Keep any other object here, and send a handle with the built-in value inside it."""
        if is_plain(value):
            return "plain", value
        if type(value) in (list, tuple):
            return type(value).__name__, [self._encode(each) for each in value]
        if type(value) is dict and is_plain(list(value)):
            return "dict", [(key, self._encode(each)) for key, each in value.items()]
        self._objects.append(value)
        inner = _built_in_value(value)
        return "object", len(self._objects) - 1, type(value).__name__[:100], inner if is_plain(inner) else None


def _built_in_value(value: "Any") -> "Any":
    """Return the built-in value inside an instance of a subclass of a built-in type, or None for any other object.

    The built-in type's own methods make the copy, because the subclass may have overridden them.
    """
    copiers: dict[type, Any] = {
        int: int.__int__,
        float: float.__float__,
        str: str.__str__,
        list: list.copy,
        tuple: lambda each: tuple(tuple.__iter__(each)),
        dict: lambda each: dict(dict.items(each)),
    }
    for kind, copy in copiers.items():
        if issubclass(type(value), kind):
            return copy(value)
    return None
