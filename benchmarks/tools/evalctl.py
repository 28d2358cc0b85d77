import json

from measuring import timed
from workloads import CHECKS

from tools.installing import installed

_VERDICT = json.dumps({"ok": True, "score": 1, "findings": []})


class Evalctl:
    name = "evalctl"
    task = "evalctl"

    def __init__(self):
        self._program = installed("evalctl==1.1.0", "evalctl")

    def can_run(self, workload):
        return not workload.image

    def run(self, workload, folder):
        checks = {"shell": True, "command": f"{CHECKS} && echo '{_VERDICT}'"}
        suite = {
            "name": "join",
            "cases": "cases.jsonl",
            "runner": {"shell": True, "command": workload.solution, "env_allowlist": ["PATH"]},
            "scorers": [{"name": "command", "id": "checks", "required": True} | checks],
        }
        case = {"task": "Join a.txt, b.txt and c.txt into all.txt.", "workspace": "workspace"}
        cases = (json.dumps(case | {"id": f"join-{n}"}) for n in range(workload.attempts))
        (folder / "suite/suite.json").write_text(json.dumps(suite))
        (folder / "suite/cases.jsonl").write_text("\n".join(cases))
        options = [f"--jobs={workload.concurrency}", "--acknowledge-unsandboxed-runner", "--json"]
        return timed([self._program, "run", "./suite", *options], folder)

    def passes(self, folder):
        scores = folder.glob("evals/runs/*/cases/*/score.json")
        return [json.loads(path.read_text())["status"] for path in scores].count("pass")
