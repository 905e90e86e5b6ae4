from celery_antflow.worker.intake.window import Window


def withheld(window, now=0, running=0, stuck=0):
    return window.withheld(now, pool_size=2, running=running, stuck=stuck)


def test_ready_calls_count_against_the_prefetch_until_as_many_have_been_claimed():
    window = Window()
    window.on_reply(became_ready=8, claimed=2, has_more=True)
    assert withheld(window) == 6
    window.on_message()
    window.on_reply(became_ready=0, claimed=1, has_more=True)
    assert withheld(window) == 5


def test_calls_that_other_workers_took_free_the_prefetch():
    window = Window()
    window.on_reply(became_ready=8, claimed=0, has_more=True)
    window.on_reply(became_ready=0, claimed=0, has_more=False)
    assert withheld(window) == 0


def test_messages_that_the_store_cannot_take_get_room_up_to_a_bound():
    assert [withheld(Window(), stuck=count) for count in (7, 5000)] == [-7, -1000]


def test_the_broker_gets_a_brief_turn_after_the_store_has_refilled_the_pool():
    window = Window()
    window.on_reply(became_ready=0, claimed=2, has_more=True)
    assert withheld(window, running=2) == 2
    window.on_reply(became_ready=0, claimed=1, has_more=True)
    assert [withheld(window, now, running=2) for now in (0, 0.05, 0.2)] == [1, 1, 2]


def test_the_brokers_turn_ends_with_its_first_message():
    window = Window()
    window.on_reply(became_ready=0, claimed=3, has_more=True)
    assert withheld(window, running=2) == 1
    window.on_message()
    assert withheld(window, running=2) == 2
