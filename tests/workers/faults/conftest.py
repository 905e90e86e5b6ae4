import pytest

from tests.harness import Proxy


@pytest.fixture
def store(make_redis):
    """A store apart from the broker, which keeps its data through a restart."""
    return make_redis(appendonly="yes")


@pytest.fixture
def link(closing, store):
    """The workers' way to the store, for a test that passes it to them."""
    return closing(Proxy(store))
