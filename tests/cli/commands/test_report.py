import tarfile

KEY = "sk-test-Zq81mVx04LpT7hRw"


def test_report_bundles_failures_without_secrets_or_the_projects_path(project, ask, monkeypatch):
    project.evals(
        f"async def test_a(c):\n    assert await c.exec('echo {KEY[3:]} {project.root}; false')"
    )
    assert project.run().code == 1
    # Set only now, so that the run's own files hold the value.
    monkeypatch.setenv("LATE_TOKEN", KEY[3:])

    code, envelope = ask("report")

    with tarfile.open(project.root / envelope["data"]["path"]) as bundle:
        files = {member.name: bundle.extractfile(member).read().decode() for member in bundle}
    assert code == 0
    assert "[REDACTED] <project>" in files["reeval-report/attempts/1/debug.log"]
    assert not any(KEY[8:] in text or str(project.root) in text for text in files.values())
