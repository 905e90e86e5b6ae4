from tests.harness.fixtures import app, elsewhere, is_free, new_app, shared_redis  # noqa: F401
