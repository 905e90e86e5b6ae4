import re

from celery_antflow import Pipeline, Stage


def test_a_wide_async_stage_on_prefork_gets_one_hint(site, tasks):
    stages = [
        Stage("wide", 500, [tasks.negate], queue="forked"),
        Stage("narrow", 6, [tasks.negate], queue="forked"),
        Stage("plain", 500, [tasks.add], queue="forked"),
    ]
    results = Pipeline(stages, name="hinted").run(range(5))
    assert [result.value for result in results] == [1, 2, 3, 4, 5]
    (hint,) = re.findall(r"Stage 'hinted/.*", site.workers[0].log)
    assert "hinted/wide' has workers=500" in hint and "only 3" in hint
    assert "celery_antflow:AsyncioPool" in hint and "Snooze" in hint
