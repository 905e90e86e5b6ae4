from django.urls import path

from batches import views as batches
from deploys import views as deploys

urlpatterns = [
    path("", deploys.deployments, name="deployments"),
    path("cancel", deploys.cancel, name="cancel"),
    path("batches/", batches.runs, name="runs"),
    path("batches/<uuid:run_id>/", batches.progress, name="run"),
    path("batches/files/<uuid:job_id>/<slug:kind>.jsonl", batches.download, name="download"),
]

handler400 = batches.bad_request
