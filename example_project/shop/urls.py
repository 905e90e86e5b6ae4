from django.urls import path

from batches import views as batches
from deploys import views as deploys

urlpatterns = [
    path("", deploys.deployments, name="deployments"),
    path("batches/", batches.start, name="start-run"),
    path("batches/<uuid:run_id>/", batches.progress, name="run"),
]
