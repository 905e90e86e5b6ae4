"""Asking for work, and seeing how far it has got."""

import uuid

from celery import states
from django.utils import timezone

from celery_antflow import status
from deploys.models import Deployment, HealthCheck, Outcome
from deploys.tasks import check_health, deploy
from shop.errors import explain


def order_deploy(environment: str, version: str, token: uuid.UUID | None = None) -> Deployment:
    """Send a deploy. The same order with the same token gets the first one's id, and its row."""
    call = deploy.delay(environment, version, str(token or uuid.uuid4()))
    return Deployment.of_call(call.id, environment, version)


def order_health_check(environment: str) -> HealthCheck:
    """Send the task once its row is committed, and never if the transaction rolls back."""
    check: HealthCheck = HealthCheck.objects.create(environment=environment)
    check_health.apply_async_on_commit((environment,), task_id=str(check.id))
    return check


def describe(deployment: Deployment) -> str:
    """Say what a deploy is doing, such as "Waiting for mutex deploy-prod"."""
    if deployment.may_change:
        if call := status(str(deployment.id)):
            if call.fate:
                return "Ending"
            return "Running" if call.state == "running" else call.message
        _record_ending(deployment)
    outcome = deployment.get_outcome_display()
    return f"{outcome}: {deployment.error}" if deployment.error else outcome


def _record_ending(deployment: Deployment) -> None:
    """A call that was revoked or lost its process could not log that, but Celery has its result.

    A call with a mutex is in the store from its send to its end. If it is not there and has no
    result, Redis has lost it.
    """
    result = deploy.AsyncResult(str(deployment.id))
    if result.state == states.REVOKED:
        outcome, error = Outcome.TERMINATED if deployment.started_at else Outcome.REVOKED, ""
    elif result.state == states.FAILURE:
        outcome, error = Outcome.FAILED, explain(result.result)
    else:
        outcome, error = Outcome.UNKNOWN, "Redis has lost this deploy. Order it again."
    # The filter keeps an ending that the task itself has logged in the meantime.
    unended = Deployment.objects.filter(id=deployment.id, outcome__in=("", Outcome.UNKNOWN))
    ended_at = deployment.finished_at or timezone.now()
    unended.update(finished_at=ended_at, outcome=outcome, error=error)
    deployment.refresh_from_db()
