import uuid

import pytest

from tests.harness import Site


@pytest.fixture(scope="module")
def site():
    with Site("together") as site:
        site.start_workers(2)
        yield site


@pytest.fixture
def key():
    return uuid.uuid4().hex
