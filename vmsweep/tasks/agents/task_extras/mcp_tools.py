"""Offer the tools of a task's MCP servers to an agent, as Inspect's tools."""

import contextlib
import itertools
import json
import re
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from typing import Any

import anyio
import httpcore
from inspect_ai.model import ContentImage, ContentText
from inspect_ai.tool import MCPServerConfigHTTP, MCPServerConfigStdio, ToolDef, ToolError, ToolParams, ToolResult
from pydantic import BaseModel, ValidationError

from vmsweep.common.text import shortened
from vmsweep.contracts.workspace import Workspace, setting_up
from vmsweep.tasks.agents.task_extras import mcp_transports
from vmsweep.tasks.agents.task_extras.mcp_transports import McpTransport, ServerConfig, ServerFailed
from vmsweep.tasks.sandbox import commands

CALL_SECONDS = 300
CONNECT_TRIES = 5
"""A server whose service has no health check may not be listening yet, so it is tried again each second."""
MAX_TOOLS = 500
MAX_LIST_CHARACTERS = 4_000_000
MAX_SCHEMA_VALUES = 20_000
PROTOCOL_VERSION = "2025-06-18"
_MAX_NAME_CHARACTERS = 64
_MAX_ERROR_CHARACTERS = 2000
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_BASE64 = re.compile(r"[A-Za-z0-9+/]+={0,2}")
_METHOD_NOT_FOUND = -32601
# `OSError` covers timeouts and TLS, and `ValueError` covers malformed addresses and results.
_FAILURES = (ServerFailed, OSError, ValueError, httpcore.ProtocolError, httpcore.UnsupportedProtocol)


class _Refused(Exception):
    """A server has answered a request with an error, and can still be used."""


class _ListedTool(BaseModel):
    name: str
    description: str | None = None
    inputSchema: dict[str, Any] = {}


class _ToolList(BaseModel):
    tools: list[_ListedTool]
    nextCursor: str | None = None


class _CallResult(BaseModel):
    content: list[dict[str, Any]] = []
    structuredContent: Any = None
    isError: bool | None = None


class _Client:
    """This talks to one server, one request at a time. After a failure, the next request connects again."""

    def __init__(self, box: Workspace, server: ServerConfig, user: str | None) -> None:
        self.server = server
        self._box = box
        self._user = user
        self._numbers = itertools.count(1)
        self._owned = contextlib.AsyncExitStack()
        self._transport: McpTransport | None = None
        self._turn = anyio.Lock()

    async def request(self, method: str, params: Mapping[str, Any]) -> Any:
        """Return a request's result. Raise `_Refused` for the server's own error, and otherwise `ServerFailed`."""
        async with self._turn:
            return await self._request(method, params)

    async def _request(self, method: str, params: Mapping[str, Any]) -> Any:
        seconds = commands.scaled_timeout(CALL_SECONDS)
        try:
            with commands.fail_after(self._box, seconds):
                self._transport = self._transport or await self._connect()
                return await self._exchange(self._transport, method, params)
        except _FAILURES as error:
            await self.close()
            cause = f"it did not answer in {seconds:,} s" if isinstance(error, TimeoutError) else str(error)
            raise ServerFailed(shortened(cause, _MAX_ERROR_CHARACTERS).rstrip(".")) from None

    async def close(self) -> None:
        self._transport = None
        with anyio.CancelScope(shield=True):
            await self._owned.aclose()

    async def _connect(self) -> McpTransport:
        transport = await mcp_transports.open_transport(self._box, self.server, self._user, self._owned)
        client = {"name": "vmsweep", "version": "1"}
        hello = {"protocolVersion": PROTOCOL_VERSION, "capabilities": {}, "clientInfo": client}
        try:
            answer = await self._exchange(transport, "initialize", hello)
        except _Refused as refusal:
            raise ServerFailed(f"it refused to start a session: {refusal}") from None
        transport.protocol_version = str(answer.get("protocolVersion") or PROTOCOL_VERSION)
        await transport.send({"jsonrpc": "2.0", "method": "notifications/initialized"})
        return transport

    async def _exchange(self, transport: McpTransport, method: str, params: Mapping[str, Any]) -> dict[str, Any]:
        number = next(self._numbers)
        request = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
        async with contextlib.aclosing(transport.exchange(request)) as messages:
            async for data in messages:
                message = _parsed(data)
                if "method" in message and "id" in message:  # The server asks us, and we offer only `ping`.
                    refusal = {"error": {"code": _METHOD_NOT_FOUND, "message": "The client does not offer that."}}
                    answer = {"result": {}} if message["method"] == "ping" else refusal
                    await transport.send({"jsonrpc": "2.0", "id": message["id"], **answer})
                elif message.get("id") == number and isinstance(message.get("result"), dict):
                    return dict(message["result"])
                elif message.get("id") == number:
                    raise _Refused(shortened(json.dumps(message.get("error")), _MAX_ERROR_CHARACTERS))
        raise ServerFailed("it closed the connection without an answer")


def _parsed(data: bytes) -> dict[str, Any]:
    """Return a message, or an empty one for anything else. Many servers also print their logs to standard output."""
    try:
        # JSON can spell half of a character, which no log could hold.
        message = json.loads(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    return message if isinstance(message, dict) else {}


@contextlib.asynccontextmanager
async def connected(
    box: Workspace, servers: Sequence[Mapping[str, Any]], user: str | None, taken_names: Collection[str] = ()
) -> AsyncIterator[list[ToolDef]]:
    """Connect to the servers as `user`, and yield their tools. Raise `SetupFailed` if a server cannot be used."""
    tools: list[ToolDef] = []
    async with contextlib.AsyncExitStack() as stack:
        for given in servers:
            shape = MCPServerConfigStdio if given["type"] == "stdio" else MCPServerConfigHTTP
            client = _Client(box, shape.model_validate(given), user)
            stack.push_async_callback(client.close)
            with setting_up():
                try:
                    for listed in await _list_tools(client):
                        name = _free_name(client.server.name, listed.name, {*taken_names, *(t.name for t in tools)})
                        tools.append(_as_tool(client, listed, name))
                except (ServerFailed, _Refused, ValueError, RecursionError) as error:
                    # The guest reports the connections that it blocked only at the end of a command.
                    await commands.run_with_timeout(box, ["bash", "-c", "true"], commands.SETUP_SECONDS)
                    cause = shortened(str(error), _MAX_ERROR_CHARACTERS)
                    raise commands.SetupFailed(
                        f"The MCP server {client.server.name} cannot be used: {cause}."
                    ) from None
        yield tools


async def _list_tools(client: _Client) -> list[_ListedTool]:
    tools: list[_ListedTool] = []
    page = await _first_page(client)
    size = 0
    for _ in range(MAX_TOOLS):
        tools += page.tools
        size += len(page.model_dump_json())
        if len(tools) > MAX_TOOLS or size > MAX_LIST_CHARACTERS:
            break
        if not page.nextCursor:
            return tools
        page = _ToolList.model_validate(await client.request("tools/list", {"cursor": page.nextCursor}))
    raise ServerFailed(f"it lists over {MAX_TOOLS} tools, or {MAX_LIST_CHARACTERS:,} characters of them")


async def _first_page(client: _Client) -> _ToolList:
    for tries_left in reversed(range(CONNECT_TRIES)):
        try:
            return _ToolList.model_validate(await client.request("tools/list", {}))
        except _Refused as refusal:
            if str(_METHOD_NOT_FOUND) not in str(refusal):
                raise
            break  # The server offers only resources or prompts.
        except ServerFailed as error:
            if not tries_left or "Connection refused" not in str(error):
                raise
            await anyio.sleep(commands.scaled_timeout(1))
    return _ToolList(tools=[])


def _free_name(server: str, tool: str, taken: Collection[str]) -> str:
    """Return a name that every model's service accepts: the tool's own, or else one that begins with its server's."""
    own, qualified = (re.sub(r"[^\w-]", "_", each, flags=re.ASCII) for each in (tool, f"{server}_{tool}"))
    numbered = (f"{qualified[: _MAX_NAME_CHARACTERS - 8]}_{number}" for number in itertools.count(2))
    names = itertools.chain([own, qualified], numbered)
    return next(name for name in names if name not in taken and 0 < len(name) <= _MAX_NAME_CHARACTERS)


def _as_tool(client: _Client, listed: _ListedTool, name: str) -> ToolDef:
    async def execute(**kwargs: Any) -> ToolResult:  # Inspect passes the arguments on unchanged only under this name.
        try:
            answer = await client.request("tools/call", {"name": listed.name, "arguments": kwargs})
            result = _CallResult.model_validate(answer)
        except (ServerFailed, _Refused, ValidationError) as error:
            cause = shortened(str(error), _MAX_ERROR_CHARACTERS)
            raise ToolError(f"The call to the MCP server {client.server.name} failed: {cause}") from None
        parts = list(map(_as_content, result.content))
        text = "\n".join(part.text for part in parts if isinstance(part, ContentText))
        if result.isError:
            raise ToolError(shortened(text, _MAX_ERROR_CHARACTERS) or "The tool failed.")
        if any(isinstance(part, ContentImage) for part in parts):
            return parts  # type: ignore[return-value]
        return text if parts or result.structuredContent is None else json.dumps(result.structuredContent)

    schema = {key: value for key, value in listed.inputSchema.items() if key not in ("$defs", "definitions")}
    parameters = ToolParams.model_validate(_inlined(schema, listed.inputSchema, (), itertools.count()))
    for key, parameter in parameters.properties.items():
        parameter.description = parameter.description or key  # Inspect requires one.
    return ToolDef(execute, name=name, description=listed.description or listed.name, parameters=parameters)


def _inlined(value: Any, root: Mapping[str, Any], expanding: tuple[str, ...], counter: Iterator[int]) -> Any:
    """Replace each `$ref` in a schema by what it names, since Inspect drops references. A cycle allows any value."""
    if next(counter) > MAX_SCHEMA_VALUES:
        raise ServerFailed(f"a tool's schema has over {MAX_SCHEMA_VALUES:,} values")
    if isinstance(value, list):
        return [_inlined(each, root, expanding, counter) for each in value]
    if not isinstance(value, dict):
        return value
    if isinstance(reference := value.get("$ref"), str):
        target: Any = None if reference in expanding else root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        own = {key: each for key, each in value.items() if key != "$ref"}
        return _inlined((target if isinstance(target, dict) else {}) | own, root, (*expanding, reference), counter)
    return {key: _inlined(each, root, expanding, counter) for key, each in value.items()}


def _as_content(part: dict[str, Any]) -> ContentText | ContentImage:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "resource", "resource": {"text": str(text)}}:
            return ContentText(text=text)
        case {"type": "image", "mimeType": kind, "data": str(data)} if kind in _IMAGE_TYPES and _BASE64.fullmatch(data):
            # Inspect would read any text but a data URL as the path of a file on the worker.
            return ContentImage(image=f"data:{kind};base64,{data}")
        case {"type": "resource_link", "uri": str(uri)}:
            return ContentText(text=uri)
    return ContentText(text="[The tool returned data that cannot be shown.]")
