"""A real Flower on loopback, and a visitor who runs no scripts."""

import base64
import contextlib
import html
import json
import re
import urllib.error
import urllib.request
from urllib.parse import quote, urlencode, urljoin

from tests.harness import free_port, wait_until
from tests.workers.monitor.commands import start

LOGIN = "ops:secret"
CONSOLE = "import celery_antflow.flower"
MARKUP = "<img src=x onerror=\"document.title='run'\">{{ 7 * 7 }}"


def authorization(login=LOGIN):
    return {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} if login else {}


def limit_path(limit):
    return f"/limits/{quote(limit, safe='')}"


def visible(markup):
    markup = re.sub(r"<(script|style).*?</\1>|<[^>]*>", " ", markup, flags=re.DOTALL)
    return " ".join(html.unescape(markup).split())


class Flower:
    def __init__(self, url, process, login):
        self.url, self.process, self._login = url, process, login
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
        )

    def text(self, path, *, method="GET", login=LOGIN):
        request = urllib.request.Request(
            self.url + path, headers=authorization(login), method=method
        )
        with self._opener.open(request, timeout=30) as response:
            return response.read().decode()

    def json(self, path, **options):
        return json.loads(self.text(path, **options))

    def page(self, path):
        return self.open(self.url + path)

    def open(self, url, fields=None, headers=None):
        """Return the page that a GET, or a POST of `fields`, leads to, whatever its status."""
        body = None if fields is None else urlencode(fields).encode()
        request = urllib.request.Request(url, body, authorization(self._login) | (headers or {}))
        try:
            response = self._opener.open(request, timeout=30)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Page(self, response.url, response.status, response.read().decode())

    def wait_for(self, result, /, **fields):
        """Wait until Flower shows the call with these fields, and return all that it shows."""
        __tracebackhide__ = True

        def shown():
            task = self.json("/api/tasks").get(result.id, {})
            assert {name: task.get(name) for name in fields} == fields, task
            return task

        return wait_until(shown, interval=0.05)


class Page:
    def __init__(self, flower, url, status, markup):
        self._flower, self.url, self.status, self.markup = flower, url, status, markup
        self.text = visible(markup)

    def rows(self, table):
        """Return the text of each row of a table, with ages such as `3.1s` as `AGE`."""
        body = re.search(rf'id="antflow-{table}".*?</thead>(.*?)</table>', self.markup, re.DOTALL)
        rows = map(visible, re.findall(r"<tr.*?</tr>", body[1], re.DOTALL))
        return [re.sub(r"\b(\d+m )?[\d.]+s\b", "AGE", row) for row in rows]

    def follow(self, text):
        links = re.findall(r'<a [^>]*href="([^"]*)"[^>]*>(.*?)</a>', self.markup, re.DOTALL)
        [href, *_] = [href for href, label in links if visible(label) == text]
        return self._flower.open(urljoin(self.url, html.unescape(href)))

    def press(self, label, *, of="", headers=None, **fields):
        """Send the form of a button, even a disabled one. `of` is its target, if it has twins."""
        forms = re.findall(r'<form [^>]*action="([^"]*)"(.*?)</form>', self.markup, re.DOTALL)
        [(action, form)] = [
            (action, form)
            for action, form in forms
            if f">{label}</button>" in form and (not of or action.endswith(f"/{of}"))
        ]
        hidden = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', form)
        fields = {name: html.unescape(value) for name, value in hidden} | fields
        return self._flower.open(urljoin(self.url, html.unescape(action)), fields, headers)


@contextlib.contextmanager
def run_flower(site, *options, config="", prefix="", login=LOGIN):
    port = free_port()
    config_path = site.directory / f"flowerconfig_{port}.py"
    config_path.write_text(config)
    options = [*options, f"--port={port}", "--address=127.0.0.1", f"--conf={config_path}"]
    options += [f"--url-prefix={prefix}", "--logging=debug"]
    if login:
        options.append(f"--basic-auth={login}")
    with start(site, "flower", *options) as process:
        process.wait_for_log("Capturing events", timeout=90)
        yield Flower(f"http://127.0.0.1:{port}" + (prefix and f"/{prefix}"), process, login)
