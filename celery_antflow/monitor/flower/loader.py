"""Finds our templates beside Flower's, and adds a few lines to Flower's own."""

from __future__ import annotations

import functools
from importlib.resources import files
from pathlib import Path

from tornado import template

#: Our templates are named as if they were in this folder of Flower's.
FOLDER = "antflow/"

#: For each of Flower's templates that we change: the text to find, and what replaces it.
_CHANGES = {
    "navbar.html": {"</ul>": '{% include "antflow/menu.html" %}</ul>'},
    "task.html": {
        "{% block container %}": '{% block container %}{% include "antflow/task_top.html" %}',
        'id="task-page"': 'id="task-page" data-figures',
        '"detail-actions">': '"detail-actions">{% include "antflow/task_controls.html" %}',
        "</header>": '</header>{% include "antflow/task_card.html" %}',
    },
}


@functools.cache
def read_file(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


class Loader(template.Loader):
    def _create_template(self, name: str) -> template.Template:
        if name.startswith(FOLDER):
            source = read_file(name.removeprefix(FOLDER))
        elif name in _CHANGES:
            source = (Path(self.root) / name).read_text(encoding="utf-8")
            for old, new in _CHANGES[name].items():
                source = source.replace(old, new, 1)
        else:
            return super()._create_template(name)
        return template.Template(source, name=name, loader=self)
