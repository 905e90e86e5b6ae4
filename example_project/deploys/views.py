from django import forms
from django.conf import settings
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from deploys.models import Deployment
from deploys.orders import describe, order_deploy


class DeployForm(forms.Form):
    environment = forms.ChoiceField(choices=[(name, name) for name in settings.DEPLOY_ENVIRONMENTS])
    version = forms.RegexField(
        r"\A[0-9A-Za-z][0-9A-Za-z.+_-]*\Z",
        max_length=40,
        initial="2.0",
        strip=True,
        error_messages={"invalid": "Use letters, digits and . + _ -, as in 2.0-rc1."},
    )


def deployments(request: HttpRequest) -> HttpResponse:
    """List the latest deploys with what each waits for, and take an order for another."""
    form = DeployForm(request.POST if request.method == "POST" else None)
    if form.is_valid():
        with transaction.atomic():
            order_deploy(**form.cleaned_data)
        return redirect("deployments")
    latest = Deployment.objects.order_by("-requested_at")[:40]
    context = {
        "form": form,
        "rows": [(deployment, describe(deployment)) for deployment in latest],
        "is_busy": not form.errors and any(not deployment.finished_at for deployment in latest),
    }
    return render(request, "deploys/list.html", context, status=400 if form.errors else 200)
