"""What a sandbox may connect to."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_reeval.egress.addresses import objection
from pytest_reeval.network.connector import Connector, ServerAddress
from pytest_reeval.network.peers import Refused
from pytest_reeval.spec.egress import USERS_MACHINE, Egress, is_host, is_loopback, matches


class Network(Connector):
    def __init__(self, policy: Egress, variables: Mapping[str, str]) -> None:
        super().__init__(variables)
        self._policy = policy
        self.automatic: set[str] = set()
        """Patterns that are allowed whatever the policy says."""

    def check(self, origin: ServerAddress) -> None:
        """Refuse by name alone: a look-up would already tell a name server something."""
        host, port = origin.host, origin.port
        if is_loopback(host):
            fix = f'For a server on the host, list and use "{USERS_MACHINE}:{port}"'
            raise Refused(f"{host} is a loopback address. {fix}.")
        if not is_host(host):
            raise Refused("the host is neither a name nor an address in its usual spelling")
        if not self._policy.permits(host, port) and not any(
            matches(pattern, host, port) for pattern in self.automatic
        ):
            raise Refused(
                f"{origin.name} is not allowed by the egress policy ({self._policy.mode}). "
                f"To reach it, list it: egress={{'allow': ['{origin.name}']}}"
            )

    def lists(self, origin: ServerAddress) -> bool:
        """Whether the user named the host, as one that the eval needs."""
        patterns = (*self._policy.allow, *self.automatic)
        return any(matches(pattern, origin.host, origin.port) for pattern in patterns)

    async def _addresses(self, origin: ServerAddress) -> list[str]:
        found = await super()._addresses(origin)
        if origin.trusted or origin.host == USERS_MACHINE:
            return found
        names = {origin.host, f"{origin.host}:{origin.port}"}
        listed = not names.isdisjoint({*self._policy.allow, *self.automatic})
        if usable := [address for address in found if not objection(address, listed=listed)]:
            return usable
        raise Refused(f"{origin.host} is {objection(found[0], listed=listed)}")
