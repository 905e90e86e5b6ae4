"""The tasks that the pages on sending, migrating, batches and webhooks define."""

import ast
from types import SimpleNamespace

from tests.harness import latch, make_app, mark, span
from tests.harness.apps import current_directory
from tests.harness.pages import examples

app = make_app(task_annotations={"webhooks.deliver": {"max_retries": 1}})


def work(value):
    with span("work", value=value):
        latch().wait()
    return value


def embed(model, texts):
    mark("embed", texts=len(texts))
    return [[len(text)] for text in texts]


def url_of(endpoint):
    return f"http://127.0.0.1:{(current_directory().parent / 'port').read_text()}/{endpoint}"


def is_definition(statement):
    is_limit = isinstance(statement, ast.Assign) and "RateLimit(" in ast.unparse(statement)
    return is_limit or isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef)


def define(page):
    """Run the page's imports and definitions. Return their names, and the rest as code."""
    statements = ast.parse("\n".join(examples(f"docs/{page}.md"))).body
    definitions = list(filter(is_definition, statements))
    uses = [each for each in statements if each not in definitions]
    names = {"__name__": page, "app": app, "work": work, "url_of": url_of}
    names["api"] = SimpleNamespace(embed=embed)
    exec(compile(ast.Module(definitions, []), page, "exec"), names)
    return names, compile(ast.Module(uses, []), page, "exec")


sending, sending_uses = define("sending")
migrating, _ = define("migrating")
batches, batches_uses = define("batches")
webhooks, _ = define("webhooks")
