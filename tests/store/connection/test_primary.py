"""Finding the primary behind Sentinel and in a Cluster, and finding it again."""

import pytest
import redis
from redis.crc import key_slot

from tests.harness import ClusterRedis, SentinelRedis
from tests.harness.redis_setups import ClusterNode

KEY = "antflow:{default}:key"


@pytest.fixture(scope="module")
def cluster():
    with ClusterRedis() as cluster:
        yield cluster


def test_sentinel_leads_to_the_new_primary_after_a_failover(closing, make_redis, open_client):
    servers = closing(SentinelRedis())
    dead = make_redis()
    dead.kill()
    client = open_client(f"sentinel://127.0.0.1:{dead.port};{servers.url}", **servers.options)
    assert client.incr(KEY) == 1
    servers.fail_over()
    assert client.incr(KEY) == 2
    assert servers.primary.client.get(KEY) == "2"


def test_sentinel_with_no_such_master(closing, failure_of):
    servers = closing(SentinelRedis())
    failure = failure_of(servers.url, master_name="other")
    assert "no master named 'other'" in str(failure) and failure.transient
    failure = failure_of(servers.url, **servers.options, min_other_sentinels=1)
    assert "min_other_sentinels" in str(failure)


def test_sentinels_have_a_password_of_their_own(closing, open_client, failure_of):
    servers = closing(SentinelRedis())
    servers.sentinel.client.execute_command("ACL", "SETUSER", "default", ">hush")
    failure = failure_of(servers.url, **servers.options)
    assert "sentinel_kwargs" in str(failure) and not failure.transient
    assert open_client(servers.url, **servers.options, sentinel_kwargs={"password": "hush"}).ping()


def test_a_demoted_primary_is_hung_up_on(make_redis, open_client):
    server = make_redis()
    client = open_client(server.url)
    before = client.client_id()
    server.client.replicaof("127.0.0.1", make_redis().port)
    with pytest.raises(redis.ResponseError):
        client.eval("redis.call('SET', KEYS[1], 1)", 1, KEY)
    assert client.client_id() != before


def test_any_cluster_node_leads_to_the_namespace(cluster, open_client):
    for url in cluster.url.split(";"):
        client = open_client(url)
        client.set(KEY, url)
        assert cluster.owner("default").client.get(KEY) == url
        assert list(client.scan_iter("antflow:*")) == [KEY.encode()]


def test_a_slot_that_has_moved_is_followed(cluster, open_client):
    client = open_client(cluster.url)
    client.set(KEY, 1)
    new_owner = cluster.move("default")
    assert client.eval("return redis.call('INCR', KEYS[1])", 1, KEY) == 2
    assert new_owner.client.get(KEY) == "2"


def test_a_cluster_node_named_as_a_plain_server(cluster, failure_of):
    other = next(node for node in cluster.nodes if node is not cluster.owner("default"))
    assert "Use redis+cluster://" in str(failure_of(other.url))


def test_a_cluster_that_is_down(closing, failure_of):
    node = closing(ClusterNode())
    url = f"redis+cluster://127.0.0.1:{node.port}"
    assert "no node serves hash slot" in str(failure_of(url))
    node.client.execute_command("CLUSTER", "ADDSLOTS", key_slot(b"default"))
    failure = failure_of(url)
    assert "Cluster that is down" in str(failure) and failure.transient
