"""The example project's own tests and settings, each in a process with no server to reach."""

import subprocess
import sys

import pytest

from tests.workers.example.shop import EXAMPLE, clean_environment


def run_python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=EXAMPLE,
        env=clean_environment(**variables),
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.fixture
def load_settings(tmp_path):
    def load(**variables):
        script = "from shop import settings as s; print(s.OPENAI_BASE_URL, s.OPENAI_API_KEY)"
        variables = {"SHOP_DATA_DIR": str(tmp_path), "SHOP_REDIS_URL": "memory://", **variables}
        return run_python("-c", script, **variables)

    return load


@pytest.mark.timeout(600)
def test_its_own_tests_pass_without_a_redis_server():
    run = run_python("-m", "pytest", "-q", "-p", "no:cacheprovider")

    assert run.returncode == 0, run.stdout + run.stderr


def test_a_key_alone_is_neither_used_nor_leads_to_the_real_service(load_settings):
    assert load_settings(OPENAI_API_KEY="mine").stdout == "http://127.0.0.1:8400/v1 stand-in\n"


def test_asking_for_the_real_service_with_a_key_selects_it(load_settings):
    # Only the settings are loaded. No client is made.
    run = load_settings(SHOP_OPENAI="real", OPENAI_API_KEY="mine")

    assert run.stdout == "https://api.openai.com/v1 mine\n"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"SHOP_OPENAI": "real"}, "Set OPENAI_API_KEY"),
        ({"SHOP_OPENAI": "yes"}, "set it to 'stand-in' or 'real'"),
        ({"SHOP_REDIS_URL": ""}, "Set SHOP_REDIS_URL"),
    ],
)
def test_a_missing_or_unclear_variable_is_named(load_settings, variables, message):
    assert message in load_settings(**variables).stderr
