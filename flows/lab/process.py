"""Entry point of the process that `griplab up` starts for each flow run. Its argument is the flow run ID."""

import logging
import sys
from uuid import UUID

from ...components.startup import speed_up_imports

if __name__ == "__main__":
    speed_up_imports()
    logging.getLogger("griplab").setLevel(logging.INFO)

    from .execution import execute_flow_run

    execute_flow_run(UUID(sys.argv[1]))
