import pytest

from tests.harness import Site

LEASE = 3
THREADS = 2


@pytest.fixture(scope="module")
def site():
    """One worker with many slots and few threads."""
    with Site("asyncio_pool", antflow_lease=LEASE, antflow_pool_threads=THREADS) as site:
        site.worker = site.start_worker("-E", pool="asyncio", concurrency=300)
        site.wait_until_workers_answer()
        yield site
        site.stop_workers()
        site.assert_no_leaks()
