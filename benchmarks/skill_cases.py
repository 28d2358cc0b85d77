"""How long pytest takes to collect 1,000 YAML cases, from its start to its exit.

    python benchmarks/skill_cases.py

Each case has two mock tools, a workspace and five checks. The figures are processor time, the
least of several runs.
"""

import tempfile
from pathlib import Path

from measuring import PYTEST, least_processor_time

CASES = 1000

LIBRARY = "tools: [{name: refund, parameters: {id: string}, returns: done}]"
CASE = """
  - name: order {n}
    task: Refund order {n}.
    tags: [smoke]
    workspace:
      files: {{order.txt: "{n}"}}
    tools:
      - ref: refund
      - name: lookup
        parameters: {{id: string}}
        returns:
          - when: {{id: "{n}"}}
            value: late
    assertions:
      - {{kind: contains, value: "{n}"}}
      - {{kind: regex, value: "order {n}\\\\b"}}
    trajectory:
      called: [lookup]
      forbidden: [refund]
    budget: {{max_tokens: 20000}}
"""
SHAPES = {
    "one file": (1, "--collect-only"),
    "50 files": (50, "--collect-only"),
    "one file, with a baseline": (1, "--collect-only", "--reeval-baseline=none"),
    "one file, as a dry run": (1, "--reeval-dry-run"),
}


def write_project(root: Path, files: int) -> None:
    (root / "reeval.yaml").write_text("harness: {kind: claude-code, model: claude-sonnet-5-6}")
    (root / "tools.yaml").write_text(LIBRARY)
    (root / "orders/evals").mkdir(parents=True)
    (root / "orders/SKILL.md").write_text("---\nname: orders\ndescription: Refunds.\n---\n")
    for file in range(files):
        cases = "".join(CASE.format(n=n) for n in range(CASES // files))
        text = f"tool_libraries: [../../tools.yaml]\ncases:{cases}"
        (root / f"orders/evals/{file}.yaml").write_text(text)


def seconds(files: int, *arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write_project(Path(folder), files)
        # Only the plugins that installing this package brings.
        plugins = ["--disable-plugin-autoload", "-p", "reeval", "-p", "asyncio", "-p", "xdist"]
        return least_processor_time([*PYTEST, *plugins, *arguments], folder)


if __name__ == "__main__":
    for name, shape in SHAPES.items():
        print(f"{CASES:,} cases in {name:<28}{seconds(*shape):.2f}s")
