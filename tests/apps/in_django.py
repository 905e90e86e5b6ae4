"""`async def` tasks that use Django's ORM. The worker's environment names the database."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor

import django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.management import call_command
from django.db import connection, connections, models

from celery_antflow import limited_task
from tests.harness import latch, make_app, span

DATABASE_VARIABLE = "ANTFLOW_TEST_DATABASE"

app = make_app()
own_threads = ThreadPoolExecutor(8)

# Django can be set up only once in a process, so the test's own process is left alone.
if DATABASE_VARIABLE in os.environ:
    database = json.loads(os.environ[DATABASE_VARIABLE])
    settings.configure(DATABASES={"default": database}, INSTALLED_APPS=["django_celery_results"])
    django.setup()

    class Note(models.Model):
        text = models.TextField()

        class Meta:
            app_label = "notes"

    call_command("migrate", verbosity=0)
    with connection.schema_editor() as editor:
        editor.create_model(Note)
    Note.objects.bulk_create([Note(text=text) for text in "abc"])
    connections.close_all()


@limited_task(app=app)
async def count(where, pause=False):
    def query():
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_sleep(0.02)")
        return Note.objects.count()

    run = {
        "the ORM's thread": Note.objects.acount,
        "to_thread": lambda: asyncio.to_thread(query),
        "any thread of asgiref's": sync_to_async(query, thread_sensitive=False),
        "its own threads": lambda: asyncio.get_running_loop().run_in_executor(own_threads, query),
    }[where]
    found = await run()
    if pause:
        with span("paused"):
            await latch().wait_async()
    return found


@limited_task(app=app)
async def read_slowly():
    texts = []
    async for note in Note.objects.order_by("text").aiterator(chunk_size=1):
        texts.append(note.text)
        with span("read"):
            await latch().wait_async()
    return texts


@limited_task(app=app, bind=True, track_started=True)
async def report_progress(self):
    meta = {}
    for meta["done"] in range(5):
        self.update_state(state="PROGRESS", meta=meta)
    meta["done"] = "changed afterwards"
    await latch().wait_async()
    self.update_state(state="PROGRESS", meta={"done": "nearly"})
    return "done"
