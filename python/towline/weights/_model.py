"""The publisher's side."""

from __future__ import annotations

from towline import _native
from towline._errors import ClosedError
from towline._exit import Closing
from towline.weights._tensors import Tensors, await_streams

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from towline._agent import Agent
    from towline._region import Region


class Model(Closing):
    """Tensors that peers may pull. It stays published until it or its agent is closed."""

    def __init__(self, agent: Agent, name: str, tensors: Mapping[str, Any], version: int) -> None:
        self.name, self._agent = name, agent
        self._tensors = Tensors(are_written=False)

        def start(records: list[Any], keep: object) -> _native.Model:
            await_streams(agent, sorted(self._tensors.gpus))
            return _native.Model(agent, name, records, keep, version)

        self._model = self._tensors.give(tensors, start)
        self._region_id = self._model.describe()[2]
        agent._kept[self._region_id] = self._model, None

    @property
    def version(self) -> int:
        """It grows by one at the end of each update."""
        return self._model.describe()[0]

    @property
    def pulls(self) -> int:
        """How many are in flight."""
        return self._model.describe()[1]

    @property
    def region(self) -> Region:
        """Metadata that has this region is the permission to pull: `agent.metadata([region])`."""
        return self._agent[f"weights/{self.name}"]

    def update(self, timeout: float | None = 5) -> _native.Update:
        """A `with` block in which the tensors may change, in place.

        Entering gives the pulls in flight `timeout` seconds to end; the rest will raise StaleError.
        New pulls wait for the end of the block. If an exception leaves it, pulls raise StaleError
        until a later update has ended well.
        """
        return self._model.update(self, timeout)

    def _settle(self) -> None:
        """For the extension: an update is complete if its tensors are in place, and at rest."""
        self._tensors.check_unmoved()
        await_streams(self._agent, sorted(self._tensors.gpus))

    def close(self) -> None:
        """Withdraw the model, and let go of its tensors. Closing again does nothing."""
        self._model.close()
        self._agent._kept.pop(self._region_id, None)
        self._tensors.forget()

    def __repr__(self) -> str:
        try:
            return f"<Model {self.name!r} at version {self.version}>"
        except ClosedError:
            return f"<Model {self.name!r} of the parent process>"


def publish(agent: Agent, name: str, tensors: Mapping[str, Any], *, version: int = 1) -> Model:
    """Let peers pull these tensors, which are served in place. Export metadata afterwards.

    Each rank publishes its own shards under the same name. A rank that restarts gives the `version`
    that the others have.
    """
    return Model(agent, name, tensors, version)
