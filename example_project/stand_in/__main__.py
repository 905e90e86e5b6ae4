import argparse
import contextlib
import dataclasses
import os

from stand_in.server import Behaviour, StandIn

parser = argparse.ArgumentParser("python -m stand_in", description="Stand in for the Batch API.")
parser.add_argument("--port", type=int, default=os.environ.get("SHOP_STAND_IN_PORT", "8400"))
for name, default in dataclasses.asdict(Behaviour()).items():
    flag = f"--{name.replace('_', '-')}"
    parser.add_argument(flag, type=type(default), default=default, help=f"default: {default}")
options = vars(parser.parse_args())

with StandIn(options.pop("port"), Behaviour(**options)) as server:
    print(f"The stand-in is ready at http://127.0.0.1:{server.server_port}/v1", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()
