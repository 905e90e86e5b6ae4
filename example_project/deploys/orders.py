"""Asking for work, and seeing how far it has got."""

from celery_antflow import status
from deploys.models import Deployment, HealthCheck
from deploys.tasks import check_health, deploy


def order_deploy(environment: str, version: str) -> Deployment:
    """Send the task once its row is committed, and never if the transaction rolls back."""
    deployment: Deployment = Deployment.objects.create(environment=environment, version=version)
    deploy.apply_async_on_commit((environment, version), task_id=str(deployment.id))
    return deployment


def order_health_check(environment: str) -> HealthCheck:
    check: HealthCheck = HealthCheck.objects.create(environment=environment)
    check_health.apply_async_on_commit((environment,), task_id=str(check.id))
    return check


def describe(deployment: Deployment) -> str:
    """Say what a deploy is doing, such as "Waiting for mutex deploy-prod"."""
    if deployment.finished_at:
        return f"Failed: {deployment.error}" if deployment.error else "Done"
    call = status(str(deployment.id))
    if call and call.state == "pending":
        return call.message
    return "Running" if call or deployment.started_at else "Sent"
