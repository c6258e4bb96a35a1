"""What a service can offer besides tools. The protocol asks through these, and so imports no server."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

from stockade.calls.schema import Json
from stockade.calls.tool import Tool
from stockade.monitor.service import Service
from stockade_policy.model import Database

PROMPT = "prompts/"  # with a prompt's name after it, the name of the row that gets that prompt


class TableService(Service):
    """Each table of its databases is a resource, behind its tools `resources/list` and `resources/read`."""

    databases: Mapping[str, Database]

    @abstractmethod
    def resource_uri(self, name: str, table: str) -> str: ...

    @abstractmethod
    def resource_arguments(self, uri: str) -> dict[str, str]:
        """For `resources/read`."""


class ThirdPartyService(Service):
    """It passes on what other servers define. Each prompt, resource and completion has a row among its tools."""

    @abstractmethod
    def instructions(self, is_off: Callable[[Tool], bool]) -> str: ...

    @abstractmethod
    def prompts(self) -> Iterator[tuple[Tool, Json]]:
        """The row that gets each, and its definition as MCP spells it."""

    @abstractmethod
    def resources(self, kind: Literal["resources", "templates"]) -> Iterator[tuple[Tool, Json]]:
        """The row that reads each, and its definition as MCP spells it."""

    @abstractmethod
    def reader_of(self, uri: str) -> str | None:
        """The name of the row that reads this resource."""

    @abstractmethod
    def completer_of(self, kind: Literal["prompts", "templates"], name: str) -> str | None:
        """The name of the row that completes the arguments of this prompt, as it is offered, or template."""
