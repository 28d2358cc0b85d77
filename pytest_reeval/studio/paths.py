"""Where each page is, from the top of the site. Every path is also a safe name for a file."""

from __future__ import annotations

from pytest_reeval.results.record import AttemptRecord, Eval
from pytest_reeval.results.store import attempt_folder, eval_folder


def runs(page: int = 1) -> str:
    return "index.html" if page == 1 else f"runs-{page}.html"


def run(id: str) -> str:
    return f"runs/{id}/index.html"


def comparison(head: str, base: str | None = None) -> str:
    return f"runs/{head}/compare/{base}.html" if base else f"runs/{head}/compare.html"


def history(eval_id: str) -> str:
    return f"evals/{slug(eval_id)}.html"


def slug(eval_id: str) -> str:
    return eval_folder(eval_id)


def attempt(run_id: str, case: Eval, attempt: AttemptRecord) -> str:
    """A folder of pages. It is not the one that the record names, which could be anywhere."""
    return f"runs/{run_id}/{attempt_folder(case.id, attempt.cell, attempt.n)}"


def tab(folder: str, name: str = "transcript", page: int = 1, beside: bool = False) -> str:
    return f"{folder}/{'beside-' * beside}{name}{f'-{page}' * (page > 1)}.html"


def file(folder: str, name: str) -> str:
    """A browser goes by the suffix of a file on disk, so only an image keeps its own."""
    return f"{folder}/files/{name}" + ".txt" * (not name.endswith(".png"))
