"""Tells whether a failed transfer had a cause of its own among the soak test's faults."""

from dataclasses import dataclass

STALL_TIMEOUT = 2  # seconds
# A lost link may be noticed only when it is next used, and TCP backs off for as long as it was cut.
AFTERMATH = 8  # seconds
LINK_ERRORS = {"UnreachableError", "DisconnectedError", "StalledError", "OutcomeUnknownError"}


@dataclass
class Failure:
    what: str
    agents: tuple[str, str]  # the initiator and its peer; for a store, the initiator twice
    start: float
    end: float
    was_linked: bool
    error: str
    message: str


@dataclass
class Spell:
    fault: str
    agent: str
    start: float
    end: float = float("inf")
    links: frozenset = frozenset()  # those of the agent's that it harms


def spells_around(failure, spells):
    return [
        spell
        for spell in spells
        if spell.agent in failure.agents and spell.start <= failure.end
        if failure.start <= spell.end + AFTERMATH
    ]


def has_cause(failure, spells, link_count):
    """Busy cores, a full log pipe, late metadata and a third agent's fate are never a cause."""
    spells = spells_around(failure, spells)
    faults = {spell.fault for spell in spells}
    lost_links = set().union(*(spell.links for spell in spells))
    if failure.agents[0] == failure.agents[1]:
        return "freeze" in faults and failure.error == "StalledError"
    if "kill" in faults:
        return True
    if failure.error == "OutcomeUnknownError" and lost_links:
        return True
    if failure.error in LINK_ERRORS and ("freeze" in faults or len(lost_links) == link_count):
        return True
    # A new link needs a descriptor at each end, and is waited for until the stall deadline.
    needs_dialling = not failure.was_linked or bool(lost_links)
    has_waited = any(
        spell.fault == "no_descriptors" and failure.end - spell.start > 0.9 * STALL_TIMEOUT
        for spell in spells
    )
    return needs_dialling and has_waited and failure.error in {*LINK_ERRORS, "SystemCallError"}


def describe(failure, spells, origin):
    def span(event):
        return f"{event.start - origin:.2f} to {event.end - origin:.2f} s"

    lines = [
        f"{failure.what} by {' with '.join(failure.agents)}, {span(failure)}: "
        f"{failure.error}: {failure.message}"
    ]
    lines += [
        f"    {spell.fault} of {spell.agent}, {span(spell)}"
        + "".join(f", eth{link}" for link in spell.links)
        for spell in spells_around(failure, spells)
    ]
    return "\n".join(lines)
