def test_the_examples_run_in_order_on_a_real_worker(make_site):
    site = make_site("pipeline_docs")
    site.start_worker()
    names = dict(vars(site.tasks))
    assert len(site.tasks.USES) > 4
    for example in site.tasks.USES:
        exec(compile(example, site.tasks.PAGE, "exec"), names)
    site.assert_no_leaks()
