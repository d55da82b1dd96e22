"""Answers the sweep's requests until it hangs up."""

import faulthandler
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from fabench.errors import FabenchError, MachineError
from fabench.revisions.imports import enter
from fabench.runner.protocol import Done, Open, Slice
from fabench.runner.worker.loads import Loads


def main(connection: Connection) -> None:
    faulthandler.enable()
    # This process is in a background group, which a terminal may stop for printing.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    try:
        opening: Open = connection.recv()
        if opening.revision is not None:
            enter(opening.revision)
        try:
            from fabench.runner.worker.device import take_device

            device = take_device(opening.device)
            # Only now: Triton reads TRITON_INTERPRET on import.
            from fabench.runner.worker.server import Server
        except ImportError as error:
            raise MachineError(f"cannot import what the kernels need: {error}. Run `fabench doctor`") from None
        server = Server(opening.suite, device, connection.send)
        suite = opening.suite
        is_users = any(spec.call for spec in suite.kernels.values()) or any(case.functions for case in suite.cases)
        loads = Loads() if is_users else None
        connection.send(Done())
        while True:
            done = server.answer(request := connection.recv())
            # Not between slices, while the GPU waits.
            connection.send(replace(done, loaded=loads.new()) if loads and not isinstance(request, Slice) else done)
    except FabenchError as error:
        connection.send(Done(error=error, spent=True))
    except Exception:
        with suppress(ConnectionError):  # the sweep is gone, which may be the error itself
            connection.send(Done(error=RuntimeError(f"the worker failed:\n{traceback.format_exc()}"), spent=True))


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
