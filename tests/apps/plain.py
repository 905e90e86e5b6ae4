"""Tasks with no limits, on an app without the package."""

from tests.harness import latch, make_app, span

app = make_app(install=False)


@app.task
def hold(n):
    with span("hold", n=n):
        latch().wait()
    return n
