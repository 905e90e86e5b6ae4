from tests.harness import wait_until


def value_after_resending(result):
    """Read the backend itself, since the sender's `AsyncResult` has been told of the failure."""
    wait_until(lambda: result.backend.get_state(result.id) == "SUCCESS")
    return result.backend.get_result(result.id)
