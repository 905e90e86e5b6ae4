import time

from celery import Task, shared_task
from django.conf import settings

from celery_antflow import Unique, limited_task
from deploys import releases
from deploys.models import Deployment, HealthCheck


@limited_task(
    bind=True,
    concurrency=3,
    mutex="deploy-{environment}",
    unique=Unique(period=24 * 3600),
    acks_late=True,
)
def deploy(self: Task, environment: str, version: str, token: str) -> str:
    """Publish a release. It waits for its limits in Redis, not in a worker's process.

    All three arguments make the `unique` key. So a form that is sent twice deploys once, and a new
    form, with its new `token`, can deploy an earlier version again.
    """
    deployment = Deployment.of_call(self.request.id, environment, version)
    with deployment.logged(self.request.hostname):
        checksum = deployment.checksum = releases.publish(environment, version)
        time.sleep(settings.DEPLOY_RESTART_SECONDS)  # where a real deploy restarts its servers
    return checksum


@shared_task(bind=True)
def check_health(self: Task, environment: str) -> str:
    """A plain Celery task, which no line of deploys holds up."""
    check, _ = HealthCheck.objects.get_or_create(
        id=self.request.id, defaults={"environment": environment}
    )
    with check.logged(self.request.hostname):
        version = check.version = releases.verify(environment)
    return version
