"""The only module that imports private names of Ray.

Ray's version is pinned, and the sweeps' tests check the effects.
"""

from typing import Any

from ray._private import node, ray_constants, services, worker

_IDLE_PROGRAM = "/bin/cat"  # This waits until its standard input is closed, which happens when the raylet ends.
_NO_PORT = "-1"


def stay_on_loopback() -> None:
    """Keep Ray on loopback. Ray reads its variable for that on import, which may be before we could set it."""
    ray_constants.ENABLE_RAY_CLUSTER = False


def aws_node_provider() -> Any:
    """Return the class behind `ray up` on AWS. It is imported only here, since it loads boto3."""
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

    return AWSNodeProvider


def keep_quiet() -> None:
    """Stop Ray from printing a paragraph on the driver's output whenever a worker dies. vmsweep reports that itself."""
    worker.print_to_stdstream = lambda data, ignore_prefix: None


def leave_out_helpers() -> None:
    """Make a Ray that this process starts do without the five helper programs that a local sweep has no use for.

    They are the autoscaler, the dashboard, the monitor of logs, and the raylet's two agents. Together they would take
    more processor time than all the rest of a sweep's start.
    """
    for name in ("start_monitor", "start_api_server", "start_log_monitor"):
        setattr(node.Node, name, lambda *arguments, **options: None)
    start_process = services.start_ray_process
    # The raylet insists on a command for each agent. It waits for an agent to choose a port only if none is given.
    replaced = {
        "--dashboard_agent_command": _IDLE_PROGRAM,
        "--runtime_env_agent_command": _IDLE_PROGRAM,
        "--metrics-agent-port": _NO_PORT,
        "--metrics_export_port": _NO_PORT,
        "--dashboard_agent_listen_port": _NO_PORT,
        "--runtime_env_agent_port": _NO_PORT,
    }

    def start_without_agents(command: list[str], kind: str, *arguments: Any, **options: Any) -> Any:
        if kind == ray_constants.PROCESS_TYPE_RAYLET:
            command = [word for word in command if word.partition("=")[0] not in replaced]
            command += [f"{flag}={value}" for flag, value in replaced.items()]
        return start_process(command, kind, *arguments, **options)

    setattr(services, "start_ray_process", start_without_agents)  # noqa: B010
