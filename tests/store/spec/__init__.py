"""The store's specification: what must hold for every mix of limits, policies and faults.

`worlds` draws tasks, queues and a list of steps from a seed. `history` plays the steps on the real
Lua, through the processes of `fleet`. `oracle` judges what those processes say and hear.

`python -m tests.store.spec 0-999` plays many seeds, and shortens the histories that fail.
"""
