import argparse
import os
import select
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from rich.console import Console

from demo import services
from demo.processes import DemoError, Processes

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def main() -> int:
    parser = argparse.ArgumentParser(
        "scripts/demo", description="Show celery_antflow on real workers and a private Redis."
    )
    parser.add_argument("--flower", action="store_true", help="serve Flower, and stay until Ctrl-C")
    parser.add_argument("--site", action="store_true", help="serve the Django site, and stay too")
    options = parser.parse_args()
    console = Console(highlight=False)
    console.width = min(console.width, 100)

    for number in STOP_SIGNALS:
        signal.signal(number, _stop)
    exit_code = 0
    try:
        with _workspace() as (processes, folder):
            _run(console, processes, folder, flower=options.flower, site=options.site)
    except Stopped as stopped:
        exit_code = 128 + stopped.signal_number
    except DemoError as error:
        print(error, file=sys.stderr)
        exit_code = 1
    console.print("\n[dim]Redis, the workers and all else that the demo started have stopped.")
    return exit_code


@contextmanager
def _workspace() -> Iterator[tuple[Processes, Path]]:
    with tempfile.TemporaryDirectory(prefix="antflow-demo-", ignore_cleanup_errors=True) as folder:
        processes = Processes(Path(folder))
        try:
            yield processes, Path(folder)
        finally:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            processes.close()


def _run(console: Console, processes: Processes, folder: Path, *, flower: bool, site: bool) -> None:
    console.print("\n[bold]celery_antflow[/]: limits and mutexes for Celery, on real workers")
    with console.status("Starting Redis and two workers"):
        services.start_core(processes, folder)
        # These need Django, which is set up only now.
        from demo import batch_act, deploy_act
    console.print(
        f"[dim]Started a private Redis, and {len(services.WORKERS)} workers of "
        f"{services.POOL_SIZE} processes each."
    )
    links = {}
    if flower:
        links["Flower"] = services.start_flower(processes)
    if site:
        links["The site"] = services.start_site(processes)

    if links and sys.stdin.isatty():
        _pause(console, processes, links, "Press Enter to begin.")
    while True:
        deploy_act.play(console, processes)
        batch_act.play(console, processes)
        if not links:
            return
        again = "Press Enter to run it again, or " if sys.stdin.isatty() else "Press "
        _pause(console, processes, links, f"{again}Ctrl-C to stop.")


def _pause(console: Console, processes: Processes, links: dict[str, str], prompt: str) -> None:
    """Wait for Enter. Off a terminal, wait until a signal comes."""
    console.print()
    celery = Path(sys.executable).with_name("celery")
    command = f"{celery} -b {os.environ['SHOP_REDIS_URL']} antflow top"
    for name, link in {**links, "In a shell": command}.items():
        console.print(f"{name:<12}{link}", style="cyan", markup=False, soft_wrap=True)
    console.print(f"[bold]{prompt}")
    while not (sys.stdin.isatty() and select.select([sys.stdin], [], [], 0)[0]):
        processes.check()
        time.sleep(0.1)
    if not sys.stdin.readline():
        raise Stopped(signal.SIGINT)


def _stop(signal_number: int, _frame: FrameType | None) -> None:
    if not isinstance(sys.exc_info()[1], Stopped):  # a second Ctrl-C must not cut the first short
        raise Stopped(signal_number)


sys.exit(main())
