"""What a service can offer besides tools. The protocol uses only these interfaces, and so imports no server."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

from stockade.calls.schema import Json
from stockade.calls.tool import Tool
from stockade.monitor.service import Service
from stockade_policy.model import Database

PROMPT = "prompts/"  # this prefix and a prompt's name make the name of the tool row that fetches the prompt


class TableService(Service):
    """A service that offers each table of its databases as a resource.

    It does so through its tools `resources/list` and `resources/read`.
    """

    databases: Mapping[str, Database]

    @abstractmethod
    def resource_uri(self, name: str, table: str) -> str: ...

    @abstractmethod
    def resource_arguments(self, uri: str) -> dict[str, str]:
        """Return the arguments with which the tool `resources/read` reads this URI."""


class ThirdPartyService(Service):
    """A service that passes on what other servers define. Each prompt, resource and completion has a tool row."""

    @abstractmethod
    async def start_ahead(self) -> None:
        """Start the servers that can come up while the event loop is blocked. Do not wait for them to answer."""

    @abstractmethod
    def instructions(self, is_off: Callable[[Tool], bool]) -> str: ...

    @abstractmethod
    def prompts(self) -> Iterator[tuple[Tool, Json]]:
        """Yield each prompt's tool row, and the prompt's definition in MCP's form."""

    @abstractmethod
    def resources(self, kind: Literal["resources", "templates"]) -> Iterator[tuple[Tool, Json]]:
        """Yield the tool row that reads each resource or template, and its definition in MCP's form."""

    @abstractmethod
    def reader_of(self, uri: str) -> str | None:
        """Return the name of the tool row that reads this resource."""

    @abstractmethod
    def completer_of(self, kind: Literal["prompts", "templates"], name: str) -> str | None:
        """Return the name of the tool row that completes the arguments of this prompt or template.

        A prompt goes by the name under which it is offered.
        """
