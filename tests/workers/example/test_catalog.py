"""The example's catalog on a real worker: `fair`, `debounce` and `unique` together."""

import re

import pytest

from tests.harness import wait_until
from tests.workers.example.shop import Shop

pytestmark = pytest.mark.slow

PRODUCTS = {"bulk": 30, "acme": 30, "small": 1}


def test_sellers_take_turns_and_their_bursts_are_merged(closing):
    shop = closing(Shop())
    sellers = {
        shop.call("send", "catalog.tasks.publish_product", seller, f"item-{n}"): seller
        for seller, count in PRODUCTS.items()
        for n in range(count)
    }
    assert len({shop.call("send", "catalog.tasks.build_sitemap") for _ in range(5)}) == 1

    [worker] = shop.start_workers(1, concurrency=1)

    sitemap = shop.directory / "catalog/sitemap.txt"
    pages = len(sellers) + len(PRODUCTS)
    wait_until(lambda: sitemap.exists() and len(sitemap.read_text().split()) == pages, timeout=90)
    published = re.findall(r"publish_product\[(\S+)\] succeeded", worker.log)
    first = [sellers[task_id] for task_id in published[:21]]
    assert first.count("small") == 1
    assert 13 <= first.count("acme") <= 17
    assert len(re.findall(r"render_storefront\S+ succeeded", worker.log)) < len(sellers) / 4
    assert worker.problems() == []
