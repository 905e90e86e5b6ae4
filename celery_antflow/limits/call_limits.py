"""What the bare `concurrency_limit()` and `rate_limit()` mean inside a task or a stage."""

from __future__ import annotations

from dataclasses import dataclass

from celery_antflow.errors import ConfigurationError
from celery_antflow.limits import checks
from celery_antflow.limits.needs import Need
from celery_antflow.limits.shared import RateLimit


@dataclass(frozen=True)
class CallLimits:
    """A pipeline puts its stage's on the request, as `antflow_call_limits`. It can be pickled."""

    concurrency: Need | None = None
    rate: Need | None = None

    @classmethod
    def declare(
        cls,
        owner: str,
        *,
        call_concurrency: int | None = None,
        call_rate: float | None = None,
        call_rate_period: float | None = None,
        call_rate_burst: float | None = None,
    ) -> CallLimits:
        """Check the options of a task, or of a stage named as in `batches/upload`."""
        concurrency = rate = None
        if call_concurrency is not None:
            size = checks.count(call_concurrency, f"call_concurrency of {owner}")
            concurrency = Need("calls", owner, size)
        period = 60.0 if call_rate_period is None else call_rate_period
        checks.positive(period, f"call_rate_period of {owner}")
        if call_rate is not None:
            checks.positive(call_rate, f"call_rate of {owner}")
            if call_rate_burst is not None:
                checks.positive(call_rate_burst, f"call_rate_burst of {owner}")
            # With a burst, a rate is a leaky bucket, as AntFlow's `call_rate` is.
            burst = call_rate_burst or max(call_rate, 1)
            limit = RateLimit(f"{owner}/calls", call_rate, period, burst=burst)
            rate = limit.fixed_need()
        elif call_rate_burst is not None or period != 60:
            raise ConfigurationError(
                f"{owner} sets call_rate_period or call_rate_burst, which mean nothing without "
                "call_rate. Set call_rate too."
            )
        return cls(concurrency, rate)
