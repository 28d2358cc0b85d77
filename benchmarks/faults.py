"""The fault test on a long run: .ci/with-engine python benchmarks/faults.py [ATTEMPTS]"""

import os
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    size = {"REEVAL_TEST_ATTEMPTS": (sys.argv[1:] or ["10000"])[0], "REEVAL_TEST_REQUIRE_ALL": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-s", "tests/test_faults.py"]
    sys.exit(subprocess.call(command, env=os.environ | size, cwd=Path(__file__).parents[1]))
