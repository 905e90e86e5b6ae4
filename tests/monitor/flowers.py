"""A real Flower on loopback."""

import base64
import contextlib
import json
import urllib.request

from tests.harness import free_port, wait_until
from tests.monitor.commands import start

LOGIN = "ops:secret"


class Flower:
    def __init__(self, url):
        self.url = url
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def text(self, path, *, method="GET", login=LOGIN):
        headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
        request = urllib.request.Request(self.url + path, headers=headers, method=method)
        with self._opener.open(request, timeout=30) as response:
            return response.read().decode()

    def json(self, path, **options):
        return json.loads(self.text(path, **options))

    def wait_for(self, result, /, **fields):
        """Wait until Flower shows the call with these fields, and return all that it shows."""
        __tracebackhide__ = True

        def shown():
            task = self.json("/api/tasks").get(result.id, {})
            assert {name: task.get(name) for name in fields} == fields, task
            return task

        return wait_until(shown, interval=0.05)


@contextlib.contextmanager
def run_flower(site, *, config="", prefix=""):
    port = free_port()
    config_path = site.directory / f"flowerconfig_{port}.py"
    config_path.write_text(config)
    options = [f"--port={port}", "--address=127.0.0.1", f"--basic-auth={LOGIN}"]
    options += [f"--conf={config_path}", f"--url-prefix={prefix}", "--logging=debug"]
    with start(site, "flower", *options) as process:
        process.wait_for_log("Capturing events", timeout=90)
        yield Flower(f"http://127.0.0.1:{port}" + (prefix and f"/{prefix}"))
