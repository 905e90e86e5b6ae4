"""A transport on which Celery sets one prefetch for the whole channel, as it does on RabbitMQ 3."""

from kombu.transport import pyamqp


class Transport(pyamqp.Transport):
    def qos_semantics_matches_spec(self, connection):
        return False
