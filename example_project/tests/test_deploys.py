import hashlib
import re
import tarfile
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from django.db import transaction
from django.test import Client
from kombu.exceptions import OperationalError

from deploys import releases
from deploys.models import Deployment, HealthCheck
from deploys.orders import describe, order_deploy, order_health_check
from deploys.tasks import check_health, deploy
from shop.errors import ExplainedError


def test_a_deploy_publishes_a_release_that_passes_the_health_check(tmp_path):
    checksum = deploy.delay("prod", "1.2", "a").get()

    [archive] = (tmp_path / "releases/prod").glob("1.2-*.tar.gz")
    assert hashlib.sha256(archive.read_bytes()).hexdigest() == checksum
    with tarfile.open(archive) as packed:
        assert "./settings.py" in packed.getnames()
    assert check_health.delay("prod").get() == "1.2"


def test_a_damaged_release_fails_the_health_check(tmp_path):
    deploy.delay("prod", "1.2", "a").get()
    [archive] = (tmp_path / "releases/prod").glob("*.tar.gz")
    archive.write_bytes(b"half")

    with pytest.raises(ExplainedError, match=r"1\.2 of prod is damaged"):
        check_health.delay("prod").get()


def test_a_deploy_waits_for_its_own_environment_only(antflow):
    with ThreadPoolExecutor() as threads, antflow.hold("deploy-prod") as held:
        prod = threads.submit(deploy.delay, "prod", "1.2", "a")
        assert deploy.delay("staging", "1.2", "b").successful()
        assert not wait([prod], timeout=0.5).done
        assert [each.environment for each in Deployment.objects.all()] == ["staging"]

        held.release()
        assert prod.result(timeout=30).successful()


def test_a_check_that_is_rolled_back_never_runs():
    with transaction.atomic():
        order_health_check("prod")
        transaction.set_rollback(True)

    assert not HealthCheck.objects.exists()


def test_a_form_that_is_sent_twice_deploys_once_and_a_new_form_deploys_again(monkeypatch):
    published = []
    monkeypatch.setattr(releases, "publish", lambda _, version: published.append(version) or "sum")

    def fill_in(version):
        [token] = re.findall(r'name="token" value="(.*?)"', Client().get("/").text)
        return {"environment": "qa", "version": version, "token": token}

    first, second, rollback = fill_in("1"), fill_in("2"), fill_in("1")
    for form in first, first, second, first, rollback:
        page = Client().post("/", form, follow=True)

    assert published == ["1", "2", "1"]
    assert Deployment.objects.count() == 3
    assert page.context["form"]["version"].value() is None


def test_the_page_takes_an_order_and_shows_its_state():
    page = Client().post("/", {"environment": "qa", "version": "2.0-rc1"}, follow=True)

    assert [(each.version, state) for each, state in page.context["rows"]] == [("2.0-rc1", "Done")]


@pytest.mark.parametrize("order", [("moon", "1"), ("qa", "../1"), ("qa", "1 2"), ("qa", "")])
def test_the_page_refuses_a_bad_order(order):
    page = Client().post("/", {"environment": order[0], "version": order[1]})

    assert page.status_code == 400
    assert not Deployment.objects.exists()


@pytest.mark.parametrize("error", [TimeoutError(), FileNotFoundError(2, "Missing", "/srv/shop")])
def test_a_failure_shows_no_class_and_no_path(monkeypatch, error):
    def publish(*_):
        raise error

    monkeypatch.setattr(releases, "publish", publish)
    order_deploy("qa", "1")

    assert describe(Deployment.objects.get()).startswith("Failed: Something unexpected went wrong.")


def test_a_deploy_that_redis_has_lost_says_so():
    lost = Deployment.objects.create(environment="qa", version="1")

    assert describe(lost) == "Unknown: Redis has lost this deploy. Order it again."
    assert "0 running or waiting" in Client().get("/").text


def test_an_order_is_not_kept_if_redis_goes_away_as_it_is_sent(monkeypatch):
    def apply_async(*_, **__):
        raise OperationalError("Connection refused.")

    monkeypatch.setattr(deploy, "apply_async", apply_async)
    page = Client().post("/", {"environment": "qa", "version": "1"})

    assert page.status_code == 503
    assert not Deployment.objects.exists()
