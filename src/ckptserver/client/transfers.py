"""Listing and cancelling transfers. Each server knows only its own, so all of them are asked."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from ..model.errors import TOO_LATE, CheckpointError, NotFound, Unavailable
from ..protocol import requests
from .config import Endpoint
from .net.retry import RetryPolicy
from .operations import Operations
from .results import TransferInfo, read_result

_PATIENCE_SECONDS = 5.0
_MOST_THREADS = 128

_Errors = dict[Endpoint, CheckpointError]


class _OneTry(RetryPolicy):
    """One dead server among many must not hold the answer up for the whole --timeout."""

    def back_off(self, error: CheckpointError) -> None:
        raise error


def _ask_each(
    ops: Operations, endpoints: list[Endpoint], request: requests.Request
) -> tuple[list[TransferInfo], _Errors]:
    config, found, errors = ops.config, dict[object, TransferInfo](), _Errors()

    def ask(endpoint: Endpoint) -> list[TransferInfo] | CheckpointError:
        try:
            if len(config.endpoints) == 1:
                items = ops.items(request)
            else:
                with closing(Operations(config._replace(endpoints=[endpoint]))) as own:
                    policy = _OneTry(min(config.timeout, _PATIENCE_SECONDS))
                    _, items = own._exchange(request, policy)
        except CheckpointError as error:
            return error
        return [read_result(TransferInfo, item, server=str(endpoint)) for item in items]

    with ThreadPoolExecutor(_MOST_THREADS) as pool:
        answers = (map if len(config.endpoints) == 1 else pool.map)(ask, endpoints)
        for endpoint, answer in zip(endpoints, answers, strict=True):
            if isinstance(answer, CheckpointError):
                errors[endpoint] = answer
            else:  # a server may be in the list under two names
                found |= {(each.id, each.started): each for each in answer}
    return [*found.values()], errors


def list_transfers(ops: Operations, job: str | None) -> list[TransferInfo]:
    endpoints = [*dict.fromkeys(ops.config.endpoints)]
    found, errors = _ask_each(ops, endpoints, requests.Transfers(job=job))
    if len(errors) == len(endpoints):
        raise errors[endpoints[0]]
    for endpoint, error in errors.items():
        ops.warn(f"the transfers of {endpoint} are not listed: {error}")
    return found


def cancel_transfer(ops: Operations, transfer_id: str) -> TransferInfo:
    endpoints = [*dict.fromkeys(ops.config.endpoints)]
    request = requests.Cancel(id=transfer_id)
    found, errors = _ask_each(ops, endpoints, request)
    others = [each for each, error in errors.items() if isinstance(error, NotFound)]
    _raise_if_too_late(errors)
    if found:
        # Its client may have lost its connection before it heard, and would then try elsewhere.
        _raise_if_too_late(_ask_each(ops, others, request.replace(job=found[0].job))[1])
        return found[0]
    if not others:
        raise errors[endpoints[0]]
    for endpoint, error in errors.items():
        # A server that cannot list transfers has given out no id.
        if endpoint not in others and error.code != "unsupported":
            raise Unavailable(
                f"the transfer {request.id} was not cancelled: it may be at {endpoint}, "
                f"which did not answer ({error})"
            )
    raise errors[others[0]]


def _raise_if_too_late(errors: _Errors) -> None:
    for error in errors.values():
        if error.code == TOO_LATE:
            raise error
