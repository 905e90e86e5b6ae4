"""These tests need no Redis and no worker: tasks run eagerly, on the `antflow` fixture's store."""

import os
import tempfile
import threading
from collections.abc import Iterator

import django
import pytest
from django.conf import settings
from django.core.management import call_command
from django.test.utils import setup_test_environment

from stand_in.server import Behaviour, StandIn

_data = tempfile.TemporaryDirectory(prefix="shop-tests-")

for variable in [name for name in os.environ if name.startswith(("CELERY_", "OPENAI_", "SHOP_"))]:
    del os.environ[variable]
os.environ.update(
    DJANGO_SETTINGS_MODULE="tests.settings", SHOP_DATA_DIR=_data.name, SHOP_REDIS_URL="memory://"
)
django.setup()
setup_test_environment()
call_command("migrate", verbosity=0)


def pytest_unconfigure() -> None:
    _data.cleanup()


@pytest.fixture(autouse=True)
def _fresh_state(antflow, tmp_path, monkeypatch) -> None:
    monkeypatch.setattr(settings, "DATA_DIR", tmp_path)
    call_command("flush", interactive=False)


@pytest.fixture
def stand_in(monkeypatch) -> Iterator[StandIn]:
    """A quick stand-in, which fails every third batch."""
    from batches import steps

    quick = Behaviour(0, 0, 0, batch_seconds=0.05, fail_every=3)
    with StandIn(0, quick) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(
            settings, "OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1"
        )
        steps.client.cache_clear()
        yield server
        server.shutdown()
