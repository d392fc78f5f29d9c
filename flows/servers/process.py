"""Entry point of a `ServerProcess`. It binds the port before the slow imports, and prints the port or the error."""

import os
import socket
import sys

from ...components.startup import speed_up_imports

if __name__ == "__main__":
    kind, host, port = sys.argv[1:]
    try:
        listener = socket.create_server((host, int(port)))
    except OSError as error:
        print(os.strerror(error.errno or 0))
        sys.exit(1)
    print(listener.getsockname()[1], flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    speed_up_imports()

    from .apps import serve_app

    serve_app(kind, listener)
