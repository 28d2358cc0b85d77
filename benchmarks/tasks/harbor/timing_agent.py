"""A Harbor agent that times commands, and then solves the task."""

import json
import os
import time
from pathlib import Path

from harbor.agents.nop import NopAgent


class TimingAgent(NopAgent):
    async def run(self, instruction, environment, context):
        times, codes = [], set()
        for _ in range(int(os.environ["BENCHMARK_COMMANDS"])):
            started = time.perf_counter()
            codes.add((await environment.exec("true")).return_code)
            times.append(time.perf_counter() - started)
        Path("times.json").write_text(json.dumps(times))

        assert codes == {0}
        await environment.exec(os.environ["BENCHMARK_SOLUTION"])
