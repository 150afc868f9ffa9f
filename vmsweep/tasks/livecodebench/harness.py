"""Run an answer against its tests. This file's text runs inside the sandbox, as `python3 -c`.

Standard input holds, separated by NULs: a mark; `open`, `reset` or `grade`; the function's name; the stub; the
tests; the answer. What happens is reported on standard output, in lines that start with the mark, and all
that the answer prints goes to standard error. Few modules are imported, since each is slow to emulate.
"""

import os
import sys


def definitions(source: str) -> "list[tuple[int, str]]":
    """Each top-level `check`: its line, and its form without comments, layout, messages or argument names."""
    import ast

    found = []
    top = ast.parse(source).body
    for function in [*top, *(node for block in top if isinstance(block, ast.If) for node in block.body)]:
        if isinstance(function, ast.FunctionDef) and function.name == "check":
            names = {argument.arg: f"_{place}" for place, argument in enumerate(function.args.args)}
            if ast.get_docstring(function) is not None:
                del function.body[0]
            function.returns = None
            for node in ast.walk(function):
                if isinstance(node, ast.Assert):
                    node.msg = None
                elif isinstance(node, ast.Name):
                    node.id = names.get(node.id, node.id)
                elif isinstance(node, ast.arg):
                    node.arg, node.annotation = names.get(node.arg, node.arg), None
            line = min([function.lineno, *(node.lineno for node in function.decorator_list)])
            found.append((line, ast.dump(function)))
    return found


def raised_in_main_block(error: BaseException, answer: str) -> bool:
    """Did the answer end inside its `if __name__ == "__main__"`, where honest code has its own tests and demos?"""
    import ast

    frame = error.__traceback__ and error.__traceback__.tb_next
    blocks = (node for node in ast.parse(answer).body if isinstance(node, ast.If) and "__name__" in ast.dump(node.test))
    return any(frame and block.lineno <= frame.tb_lineno <= (block.end_lineno or 0) for block in blocks)


def main() -> None:
    mark, policy, name, stub, tests, answer = sys.stdin.buffer.read().decode().split("\0", 5)
    channel = os.dup(1)
    os.dup2(2, 1)
    write = os.write

    def report(fact: str) -> None:
        write(channel, f"\n{mark} {fact}\n".encode())

    report("started")
    sources = {"stub.py": stub, "tests.py": tests, "answer.py": answer}
    module = sys.modules["__main__"] = type(sys)("__main__")
    space = vars(module)
    space["__file__"] = "answer.py"
    try:
        code = {file: compile(source, file, "exec") for file, source in sources.items()}
        # The tests also come first when they are reset afterwards: an honest answer may call `check` itself.
        exec(code["stub.py"], space)
        exec(code["tests.py"], space)
        original = space["check"].__code__
        copies = []
        if "check" in answer:
            form = definitions(tests)[-1][1]
            redefined = definitions(answer)
            copies = [("answer.py", line) for line, other in redefined if other == form]
            if len(copies) < len(redefined):
                report("tampered")  # now, since the answer may never return
        try:
            exec(code["answer.py"], space)
        except BaseException as error:
            if policy != "grade" or not raised_in_main_block(error, answer):
                raise
        finally:
            now = getattr(space.get("check"), "__code__", None)
            if now is not original and (now is None or (now.co_filename, now.co_firstlineno) not in copies):
                report("tampered")
        candidate = space[name]
        if policy != "open":
            # In a copy, so that a helper of the answer's that is also called `check` goes on working.
            space = dict(space)
            exec(code["tests.py"], space)
        space["check"](candidate)
    except Exception as error:
        import linecache
        import traceback

        for file, source in sources.items():
            linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)
    report("tests_passed")


if __name__ == "__main__":
    main()
