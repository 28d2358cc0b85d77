"""One turn, with the gateway as the witness of what the model's provider did.

An agent's own word cannot settle that: some exit 0 on a rejected key, some report an outage as
their answer, and some retry for minutes.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_reeval.harness.base import Reply, Session
from pytest_reeval.harness.transcript import Failure, Prompt, Status, Transcript
from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.usage import total_cost, total_usage

if TYPE_CHECKING:
    from pytest_reeval.egress.meter import Meter, ModelCall
    from pytest_reeval.provision.site import Site


async def take_turn(
    session: Session, site: Site, meter: Meter, prompt: str, transcript: Transcript
) -> Reply:
    """Send a prompt, and raise whatever went wrong that is not the agent's doing.

    The transcript gets the prompt first and the turn's end last, however it ends.
    """
    earlier = len(meter.calls)
    status: Status = "error"
    transcript.add(Prompt(prompt))
    try:
        reply = await _unless_fatal(session, site, prompt, transcript)
        calls = meter.calls[earlier:]
        if reply.error is not None:
            transcript.add(Failure(reply.error))
        if fault := provider_fault(calls, turn_failed=reply.error is not None):
            raise fault
        if reply.error is not None and site.recipe.routes and not _answered(calls):
            name = site.recipe.harness_name
            message = f"{name} failed before its model had answered: {reply.error}"
            raise ReevalError(Code.HARNESS_FAILED, message)
        status = reply.status
        return _as_metered(reply, calls)
    except ReevalError as error:
        fault = provider_fault(meter.calls[earlier:], turn_failed=True)
        if fault and error.code is Code.HARNESS_FAILED:
            raise fault from error
        raise
    except asyncio.CancelledError:
        status = "aborted"
        raise
    finally:
        transcript.end(status)


def provider_fault(calls: Sequence[ModelCall], *, turn_failed: bool = False) -> ReevalError | None:
    """The provider's failure that the agent had not overcome by the last of these calls.

    A side request, such as one for a title, neither makes a fault nor clears one, unless it was
    the last thing that a failed turn did.
    """
    decided = [call for call in calls if call.error or call.status is not None]
    if not decided:
        return None
    return _conversation(decided)[-1].error or (decided[-1].error if turn_failed else None)


async def _unless_fatal(session: Session, site: Site, prompt: str, transcript: Transcript) -> Reply:
    fatal = site.gateway.fatal
    sending = asyncio.create_task(session.send(prompt, transcript))
    try:
        await asyncio.wait((sending, fatal), return_when=asyncio.FIRST_COMPLETED)
    finally:
        sending.cancel()
        await asyncio.gather(sending, return_exceptions=True)
    if fatal.done():
        raise fatal.result()
    return sending.result()


def _conversation(calls: Sequence[ModelCall]) -> Sequence[ModelCall]:
    """The calls that do the agent's work. Unlike its side requests, they offer the model tools."""
    return [call for call in calls if call.offers_tools] or calls


def _answered(calls: Sequence[ModelCall]) -> list[ModelCall]:
    return [call for call in calls if call.status is not None and not call.error]


def _as_metered(reply: Reply, calls: Sequence[ModelCall]) -> Reply:
    # A refused request uses no tokens, but a reply that was cut off may have.
    billed = [call for call in calls if call.usage] + [c for c in _answered(calls) if not c.usage]
    if not billed:
        return reply
    return replace(
        reply,
        usage=total_usage(call.usage for call in billed) or reply.usage,
        cost_usd=total_cost(call.cost_usd for call in billed),
        model=_conversation(billed)[-1].model or reply.model,
    )
