"""What an agent has moved, and how that went."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from towline._native import Agent, TrafficFields


class Traffic:
    """The counts for one peer, transport and operation. The peer "" is all that have no row.

    `errors` maps causes to counts. `durations` maps each bucket's upper bound in seconds to the
    successes in it, and `seconds` is their sum. `queued_seconds` is the part of that before each
    transfer's first request. Those four cover the agent's own transfers only.
    """

    def __init__(self, fields: TrafficFields) -> None:
        self.peer, self.transport, self.operation = fields[:3]
        self.requests, self.failures, self.nbytes, self.errors = fields[3:7]
        self.seconds = fields[7] / 1e9
        self.queued_seconds = fields[9] / 1e9
        *bounded, rest = memoryview(fields[8]).cast("Q")
        self.durations = {2**i / 1e6: count for i, count in enumerate(bounded)}
        self.durations[float("inf")] = rest

    def __repr__(self) -> str:
        return (
            f"<Traffic {self.operation} {self.peer!r} over {self.transport}: "
            f"{self.requests} requests, {self.failures} failed, {self.nbytes} bytes>"
        )


class Metrics:
    """An agent's counters, which are always on. Each call reads them afresh."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def traffic(self) -> list[Traffic]:
        """One entry for each peer, transport and operation that has been used."""
        return [Traffic(fields) for fields in self._agent._list_traffic()]

    def fallbacks(self) -> dict[tuple[str, str], int]:
        """How often a slower way had to be taken, by peer and kind."""
        return {(peer, kind): count for peer, kind, count in self._agent._list_fallbacks()}

    def text(self, *, nixl_names: bool = False) -> str:
        """Everything in Prometheus's text format; with `nixl_names`, also NIXL's series."""
        return self._agent._metrics_text(nixl_names)

    def serve(self, address: str | int = 0, *, nixl_names: bool = False) -> int:
        """Serve text() at /metrics until the agent closes, and return the port.

        The address is a port, "host:port" or "host:first-last". No host means loopback.
        """
        self._agent._serve_metrics(str(address), nixl_names)
        return self._agent._metrics_port()

    @property
    def port(self) -> int | None:
        """The port that is served, if any."""
        return self._agent._metrics_port() or None
