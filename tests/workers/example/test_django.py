"""Django's settings, transactions, django-celery-results and django-celery-beat, on a worker."""

import pytest

from tests.harness import RedisServer, wait_until
from tests.workers.example.shop import Shop

DEPLOY = "deploys.tasks.deploy"
CHECK_HEALTH = "deploys.tasks.check_health"


@pytest.fixture(scope="module")
def store():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def shop(store):
    with Shop(
        INSTALLED_APPS=["deploys", "batches", "django_celery_results", "django_celery_beat"],
        CELERY_RESULT_BACKEND="django-db",
        CELERY_ANTFLOW_STORE_URL=store.url,
        CELERY_ANTFLOW_STORE_OPTIONS={"client_name": "from-django"},
        CELERY_ANTFLOW_NAMESPACE="shop",
        CELERY_ANTFLOW_WORKER_GROUP="web",
        CELERY_ANTFLOW_MAX_CONCURRENT_EXECUTIONS=2,
        CELERY_BEAT_SCHEDULER="django_celery_beat.schedulers:DatabaseScheduler",
        CELERY_BEAT_MAX_LOOP_INTERVAL=0.2,
        CELERY_BEAT_SCHEDULE={
            "in settings": {
                "task": CHECK_HEALTH,
                "args": ["by-settings"],
                "schedule": 1,
                "options": {"mutex": "from-settings"},
            }
        },
        DEPLOY_RESTART_SECONDS=0.5,
    ) as shop:
        shop.start_workers(1)
        yield shop


@pytest.fixture(autouse=True)
def _release(shop):
    yield
    shop.call("release")


def wait_for_message(shop, task_id, message):
    wait_until(lambda: shop.call("waiting_message", task_id) == message)


def wait_for_state(shop, task_id, state):
    wait_until(lambda: shop.call("state", task_id) == state, interval=0.1)


def test_settings_choose_the_store_its_options_and_the_namespace(shop, store):
    shop.call("hold", "deploy-prod")
    task_id = shop.call("send", DEPLOY, "prod", "1", "token")
    wait_for_message(shop, task_id, "Waiting for mutex deploy-prod")

    assert {key.split(":")[1] for key in store.client.keys("*")} == {"{shop}"}
    assert "from-django" in {client["name"] for client in store.client.client_list()}
    assert shop.redis.client.keys("antflow:*") == []
    shop.call("release")
    wait_for_state(shop, task_id, "SUCCESS")


def test_settings_give_the_lease_and_the_worker_group(shop):
    settings = shop.call("antflow_settings")

    assert (settings.lease, settings.worker_group) == (15, "web")


def test_settings_cap_the_worker_below_its_pool_and_the_tasks_own_limit(shop):
    for task_id in [shop.call("send", DEPLOY, f"capped-{n}", "1", "token") for n in range(6)]:
        wait_for_state(shop, task_id, "SUCCESS")

    rows = shop.call("rows", "deploys.Deployment", environment__startswith="capped")
    at_once = [
        sum(b["started_at"] <= a["started_at"] < b["finished_at"] for b in rows) for a in rows
    ]
    assert max(at_once) == 2


def test_delay_on_commit_sends_at_the_commit_and_keeps_the_limits(shop):
    assert shop.call("deploy_on_commit", "qa", "1", roll_back=True) == ([], [])

    shop.call("hold", "deploy-qa")
    before, [task_id] = shop.call("deploy_on_commit", "qa", "2")

    assert before == []
    wait_for_message(shop, task_id, "Waiting for mutex deploy-qa")
    shop.call("release")
    wait_for_state(shop, task_id, "SUCCESS")


def test_a_call_that_waited_has_its_result_in_the_database(shop):
    shop.call("hold", "deploy-dev")
    task_id = shop.call("send", DEPLOY, "dev", "1", "token")
    wait_for_message(shop, task_id, "Waiting for mutex deploy-dev")
    assert shop.call("state", task_id) == "PENDING"

    shop.call("release")

    wait_for_state(shop, task_id, "SUCCESS")
    [result] = shop.call("rows", "django_celery_results.TaskResult", task_id=task_id)
    [deployment] = shop.call("rows", "deploys.Deployment", id=task_id)
    assert result["result"] == f'"{deployment["checksum"]}"'


def test_a_call_that_expires_while_it_waits_is_revoked_in_the_database(shop):
    shop.call("hold", "deploy-late")
    task_id = shop.call("send", DEPLOY, "late", "1", "token", expires=2)

    wait_for_state(shop, task_id, "REVOKED")
    assert shop.call("rows", "deploys.Deployment", id=task_id) == []


def test_a_pipeline_runs_with_results_in_the_database(shop):
    assert shop.call("outcomes", shop.call("start_run", 2)) == [None, None]
    assert len(shop.call("rows", "django_celery_results.TaskResult", status="SUCCESS")) >= 8


def test_periodic_tasks_wait_for_their_mutexes(shop):
    def work():
        models = "deploys.Deployment", "deploys.HealthCheck"
        found = [shop.call("rows", model, environment__startswith="by-") for model in models]
        return {row["environment"] for rows in found for row in rows}

    mutexes = "deploy-by-task", "from-headers", "from-settings"
    for name in mutexes:
        shop.call("hold", name)
    shop.call("add_periodic_task", "declared", DEPLOY, ["by-task", "1", "token"], {})
    headers = {"antflow_mutex": "from-headers"}
    shop.call("add_periodic_task", "in headers", CHECK_HEALTH, ["by-headers"], headers)

    with shop.start("celery", "-A", "shop", "beat"):
        wanted = {f"Waiting for mutex {name}" for name in mutexes}
        wait_until(lambda: work() or wanted <= set(shop.call("all_messages")), 60, interval=0.1)
    assert work() == set()

    shop.call("release")
    wait_until(lambda: work() == {"by-task", "by-headers", "by-settings"}, interval=0.1)
