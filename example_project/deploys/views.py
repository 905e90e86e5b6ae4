from django import forms
from django.conf import settings
from django.db.models import F
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from celery_antflow import control
from deploys.models import Deployment
from deploys.orders import describe, order_deploy
from shop.forms import OrderForm
from shop.redis_check import REDIS_ERRORS, check_redis

MOST_OPEN_ROWS = 100
MOST_ENDED_ROWS = 40

#: What the visitor is told for each outcome of `control.cancel`.
NOTICES = {
    "dropped": "The deploy is cancelled.",
    "running": "The deploy had already started, so it goes on.",
    "ended": "The deploy had already ended, so nothing was cancelled.",
    "unknown": "Redis no longer has that deploy, so nothing was cancelled.",
    "away": "Nothing was cancelled: Redis cannot be reached. Try again later.",
}


class DeployForm(OrderForm):
    environment = forms.ChoiceField(choices=[(name, name) for name in settings.DEPLOY_ENVIRONMENTS])
    # Empty on every new page, so that the second click of a double click orders nothing.
    version = forms.RegexField(
        r"\A[0-9A-Za-z][0-9A-Za-z.+_-]*\Z",
        max_length=40,
        strip=True,
        error_messages={"invalid": "Use letters, digits and . + _ -, as in 2.0-rc1."},
    )


def deployments(request: HttpRequest) -> HttpResponse:
    """List the deploys with what each waits for, and take an order for another."""
    if request.method != "POST":
        # The form opens on the last choice. Going back to "prod" would invite a wrong deploy.
        form = DeployForm(initial={"environment": request.GET.get("environment")})
        return _page(request, form)
    form = DeployForm(request.POST)
    if not form.is_valid():
        return _page(request, form, status=400)
    try:
        check_redis()
        order_deploy(**form.cleaned_data)
    except REDIS_ERRORS:
        form.add_error(None, "Nothing was sent: Redis cannot be reached. Try again later.")
        return _page(request, form, status=503, is_redis_away=True)
    return redirect(f"{request.path}?environment={form.cleaned_data['environment']}")


class CancelForm(forms.Form):
    id = forms.UUIDField()


@require_POST
def cancel(request: HttpRequest) -> HttpResponse:
    """Cancel a deploy if it still waits, and say what really happened."""
    form = CancelForm(request.POST)
    if not form.is_valid():
        raise Http404("There is no such deploy.")
    deployment = get_object_or_404(Deployment, id=form.cleaned_data["id"])
    outcome: str
    try:
        outcome = control.cancel(deployment.id)
    except REDIS_ERRORS:
        outcome = "away"
    return redirect(f"/?environment={deployment.environment}&cancel={outcome}")


def _page(
    request: HttpRequest, form: DeployForm, status: int = 200, is_redis_away: bool = False
) -> HttpResponse:
    """Show running deploys first, then waiting ones in their order, then the latest that ended."""
    unended = Deployment.objects.filter(finished_at=None)
    running_first = unended.order_by(F("started_at").asc(nulls_last=True), "requested_at")
    ended = Deployment.objects.exclude(finished_at=None).order_by("-finished_at")
    # A deploy that ends between the two queries is in both.
    shown = dict.fromkeys([*running_first[:MOST_OPEN_ROWS], *ended[:MOST_ENDED_ROWS]])
    rows = []
    for deployment in shown:
        state = "Unknown"
        try:
            if not (deployment.may_change and is_redis_away):
                state = describe(deployment)
        except REDIS_ERRORS:
            is_redis_away = True
        rows.append((deployment, state))
    open_count = unended.count()
    context = {
        "form": form,
        "notice": NOTICES.get(request.GET.get("cancel", "")),
        "rows": rows,
        "open_count": open_count,
        "hidden_count": max(open_count - MOST_OPEN_ROWS, 0),
        "is_redis_away": is_redis_away,
    }
    return render(request, "deploys/list.html", context, status=status)
