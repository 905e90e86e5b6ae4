import time

from celery import Task, shared_task
from django.conf import settings

from celery_antflow import limited_task
from deploys import releases
from deploys.models import Deployment, HealthCheck


@limited_task(bind=True, concurrency=3, mutex="deploy-{environment}", acks_late=True)
def deploy(self: Task, environment: str, version: str) -> str:
    """Publish a release. It waits for its limits in Redis, not in a worker's process."""
    deployment, _ = Deployment.objects.get_or_create(
        id=self.request.id, defaults={"environment": environment, "version": version}
    )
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
