"""Test how compose files and Dockerfiles are read into stacks. No VM is needed."""

from pathlib import Path

import pytest
from inspect_ai.util import ComposeConfig, ComposeService

from tests.support.common import write
from vmsweep.common.errors import InputError
from vmsweep.compose import dockerfiles
from vmsweep.compose.stacks import StackReader
from vmsweep.compose.variables import Variables


def read(text, metadata=None, **options):
    return StackReader(**options).read(str(write("task/any name.yml", text)), metadata or {}, Path("task"))


def service(lines, more="", **options):
    """Read a file whose default service has the settings in `lines`, and which ends with the text `more`."""
    return read(f"services:\n  default: {{image: a, {lines}}}\n{more}", **options)


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("$A ${A} $$A $1 $", "a a $A $1 $"),
        ("${EMPTY:-x} ${EMPTY-x} ${UNSET-x} ${UNSET}.", "x  x ."),
        ("${A:+y} ${EMPTY:+y} ${EMPTY+y} ${UNSET+y}.", "y  y ."),
        ("${UNSET:-${ALSO:-${A}}}}", "a}"),
        ("${TRICK}", "${A}"),
    ],
)
def test_variables_are_filled_in_as_compose_does(text, filled):
    assert Variables({"A": "a", "EMPTY": "", "TRICK": "${A}"}).fill(text) == filled


def test_only_named_host_variables_are_read_and_sample_text_stays_text(monkeypatch):
    monkeypatch.setenv("SECRET", "s")
    monkeypatch.setenv("SHARED", "yes")
    write("task/.env", "SECRET=s")
    lines = 'environment: [SECRET, SHARED, "A=${SECRET}", "B=${SAMPLE_METADATA_MY_NOTE}"]'
    stack = service(lines, metadata={"my note": '"}\nx: ${HOME}'}, pass_env=["SHARED"])
    assert stack.compose["services"]["default"]["environment"] == {"SHARED": "yes", "A": "", "B": '"}\nx: $${HOME}'}


def test_files_as_people_save_them_give_the_same_stack():
    text = "services:\n  default:\n    image: a\n    restart: no\n    ports: [22:22]\n"
    clean = read(text)
    assert clean.compose["services"]["default"] == {"image": "a", "restart": "no", "ports": ["22:22"]}
    for data in [
        text.replace("\n", "\r\n").encode(),
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        f"---\nversion: '3'\n{text}".encode(),
        f"{text}---\n".encode(),
        text.replace("\n", "\t\n").replace(": ", ":\t").encode(),
    ]:
        Path("saved.yaml").write_bytes(data)
        assert StackReader().read("saved.yaml", {}, None) == clean


def test_anchors_extends_and_includes_are_merged_and_services_with_profiles_are_dropped():
    write("task/sub/base.yaml", "services:\n  base: {image: b, environment: [A=1, B=1], volumes: ['./data:/data']}")
    write("task/sub/more.yaml", "services:\n  more: {image: m}")
    write("task/sub/data/file", "x")
    stack = read("""
        include: [sub/more.yaml]
        x-common: &common {init: true}
        services:
          main: {<<: *common, x-default: true, extends: {file: sub/base.yaml, service: base}, environment: {B: 2}}
          debug: {image: never, profiles: [debug]}
    """)
    main = stack.compose["services"]["main"]
    assert (stack.default, stack.image_names, stack.files.paths) == ("main", ["b", "m"], ("sub/data",))
    assert (main["init"], main["environment"]) == (True, {"A": "1", "B": 2})
    assert main["volumes"][0]["source"] == "/scratch/project/sub/data"


def test_a_service_that_extends_one_of_its_own_file_keeps_its_context_and_octal_modes():
    write("task/sub/Dockerfile", "FROM from-sub")
    stack = read("""
        services:
          base: {build: ./sub, volumes: [{type: tmpfs, target: /t, tmpfs: {mode: 01777}}]}
          default: {extends: {file: any name.yml, service: base}, build: {target: dev}}
    """)
    default = stack.compose["services"]["default"]
    assert (stack.builds[default["image"]].bases, default["volumes"][0]["tmpfs"]) == (("from-sub",), {"mode": 0o1777})


def test_a_compose_config_object_is_read_like_a_file():
    config = ComposeConfig(services={"default": ComposeService(image="a", mem_limit="3g", cpus=1.5)})
    stack = StackReader().read(config, {}, None)
    assert (stack.image_names, stack.size.memory_mib, stack.size.cpus) == (["a"], 3584, 2)


@pytest.mark.parametrize(
    ("lines", "more", "size"),
    [
        ("", "", (2048, 1, 16)),
        ("mem_limit: 0.5gb", "", (1024, 1, 16)),
        ("deploy: {resources: {limits: {memory: 4G, cpus: '2.5'}}}", "x-vmsweep: {disk: 40g}", (4608, 3, 40)),
        ("mem_limit: 1073741824, cpus: 0.5", "  b: {image: b, cpus: 1}\n  c: {image: c}", (3072, 2, 16)),
    ],
)
def test_the_vm_is_sized_from_the_limits(lines, more, size):
    assert tuple(service(lines, more).size.model_dump().values()) == size


@pytest.mark.parametrize(
    ("lines", "more", "message"),
    [
        ("gpus: all", "", "service default asks for a GPU"),
        ("deploy: {resources: {reservations: {devices: [{capabilities: [gpu]}]}}}", "", "asks for a GPU"),
        ("devices: ['/dev/kvm:/dev/kvm']", "", "the host's device /dev/kvm"),
        ("volumes: ['/var/run/docker.sock:/s']", "", "docker.sock, outside the task's folder"),
        ("volumes: ['../x:/x']", "", "outside the task's folder"),
        ("volumes: ['./link:/x']", "", "is /etc, outside the task's folder"),
        ("volumes: ['~/.ssh:/x']", "", "outside the task's folder"),
        ("volumes: [{type: bind, source: ./absent, target: /x}]", "", "which does not exist"),
        ("env_file: .env", "", "where keys are kept"),
        ("", "volumes: {v: {driver_opts: {o: bind, device: /}}}", "volumes.v lives on the host"),
        ("", "networks: {n: {external: true}}", "networks.n lives on the host"),
        ("platform: linux/arm64", "", "a platform other than"),
        ("scale: 2", "", "replicas"),
        ("mem_limit: lots", "", "'lots', which is not a size"),
        ("command: '${NEEDED:?say which}'", "", "pass it with --pass-env NEEDED"),
        ("command: '${'", "", "is not a variable"),
        ("extends: default", "", "extends itself"),
        ("volumes: [3]", "", "not a valid compose file"),
        ("", "  b: {}", "service b has neither"),
        ("", "  b: {image: UPPER}", "'UPPER' is not an image's name"),
        ("", "  b: {build: 'https://example.test/r.git'}", "is not a folder on this machine"),
        ("", "\tb: 1", "not valid YAML.*line 3"),
        ("healthcheck: {test: ! grep -q starting log}", "", "line 2: YAML takes ! for a tag"),
        ("", "---\nservices: {}", "line 4: a second document"),
        ("", "x-a: &a [*a]", "nests more than 50 deep"),
    ],
)
def test_what_cannot_work_is_refused_by_name(lines, more, message):
    Path("task").mkdir()
    Path("task/link").symlink_to("/etc")
    with pytest.raises(InputError, match=f"(?s)any name.yml.*{message}"):
        service(lines, more)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (
            "x-0: &m0 {a: 1}\n" + "".join(f"x-{n + 1}: &m{n + 1} {{<<: [*m{n}, *m{n}]}}\n" for n in range(22)),
            "200,000 values",
        ),
        (f"x-a: &a {'x' * 20_000}\nx-b: [{'*a,' * 1000}]", "16 MiB of text"),
        (
            f"  b: {{image: a, command: {'x' * 40_000}}}\n" + "".join(f"  s{n}: {{extends: b}}\n" for n in range(500)),
            "16 MiB of text",
        ),
        (f"x-a: {'$SAMPLE_METADATA_BIG ' * 20}", "hold over 16 MiB"),
        (f"x-a: [{'$SAMPLE_METADATA_BIG,' * 20}]", "16 MiB of text"),
    ],
    ids=["merge keys", "aliases", "extends", "variables in one value", "variables in many values"],
)
def test_a_small_file_that_would_be_huge_is_refused(more, message):
    with pytest.raises(InputError, match=message):
        service("", more, metadata={"big": "x" * 2**20})


def test_dates_and_escaped_emoji_reach_the_container_as_typed():
    stack = service('environment: {A: 2026-12-29T10:00:00Z, B: 2026-13-45, C: "\\ud83d\\ude00"}')
    typed = {"A": "2026-12-29T10:00:00Z", "B": "2026-13-45", "C": "\U0001f600"}
    assert stack.compose["services"]["default"]["environment"] == typed


def test_a_mounted_folder_is_known_by_its_contents_but_not_by_keys_or_sweeps_in_it():
    def key():
        return service("volumes: ['.:/task']").key

    write("task/data", "1")
    first = key()
    write("task/.env", "KEY=1")
    write("task/runs/a/manifest.json", "{}")
    write("task/runs/a/events.jsonl", "")
    assert key() == first
    write("task/data", "2")
    assert key() != first


def test_substitutes_match_any_spelling_and_must_be_used():
    write("made.tar", "")
    assert service("", substitutes=["docker.io/library/a:latest=made.tar"]).substitutes == {
        "a": f"archive:{Path.cwd()}/made.tar"
    }
    assert service("build: .", substitutes=["a=b"]).builds == {}
    with pytest.raises(InputError, match="Unknown image to substitute: 'typo'"):
        StackReader(substitutes=["typo=b"]).substitutes.require_used()


def test_the_images_and_files_that_a_dockerfile_uses_are_found():
    text = """
        ARG TAG=1 BASE="base"
        # FROM commented
        from --platform=$BUILDPLATFORM ${BASE}:$TAG AS First
        RUN python3 <<'END'
        from os import path
        END
        RUN cat << EOF > app.py
        from flask import Flask
        EOF
        RUN echo $((1 << shift )) && \\
            copy not this
        RUN --mount=type=cache,target=/c --mount=type=bind,source=lock,target=/l true
        FROM first
        COPY --from=first /a /a
        COPY --from=tools:2 /t /t
        COPY --chown=1 one two*.txt /to/
        ADD ["with space", "https://example.test/x", "/to/"]
    """
    assert dockerfiles.find_inputs(text, {"TAG": "9"}) == (
        ["base:9", "tools:2"],
        ["lock", "one", "two*.txt", "with space"],
    )


@pytest.mark.parametrize(("copied", "unused"), [("src", "unused"), (".", "logs/a.eval")])
def test_a_build_depends_only_on_the_files_that_it_copies(copied, unused):
    def key():
        return StackReader().read(str(write("task/Dockerfile", f"FROM a\nCOPY {copied} /src")), {}, None).key

    write("task/src/code", "1")
    write("task/.dockerignore", "# notes\n.*\n**/*.log\n")
    first = key()
    write(f"task/{unused}", "1")
    write("task/src/ignored.log", "1")
    assert key() == first
    write("task/src/code", "2")
    assert key() != first
