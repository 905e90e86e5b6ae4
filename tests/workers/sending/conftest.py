from tests.harness.fixtures import elsewhere, new_app  # noqa: F401
