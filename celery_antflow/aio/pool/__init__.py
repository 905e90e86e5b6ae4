"""A Celery pool that runs `async def` tasks as coroutines on one event loop.

Every call goes through Celery's own tracer, which is synchronous and blocks on the result backend,
so it must not run on the loop. For an `async def` task it runs in a greenlet on one of a few
*tracer threads*. When it reaches the task's function, the coroutine goes to the loop, and the
greenlet is suspended until that ends. Celery keeps the current request for each greenlet, so
thousands of calls can be halfway through the tracer on one thread.

A plain function runs, tracer and all, on one of the *function threads*.
"""
