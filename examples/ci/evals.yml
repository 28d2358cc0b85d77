# Copy this to .github/workflows/evals.yml. Runs on main are committed to evals/.history, and a
# pull request fails if it regresses against the nearest of them.
name: evals

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  evals:
    # A pull request from a fork gets no secrets.
    if: github.event.pull_request.head.repo.fork != true
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # compare looks for its base among the commits before this one

      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"

      - run: pip install pytest-reeval

      # Exit 1 is a failed gate, which compare rules on. Anything higher fails the job here.
      - name: Run the evals
        id: evals
        run: reeval run || [ $? -eq 1 ]
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}

      - name: Compare with main
        if: github.event_name == 'pull_request'
        run: |
          status=0
          reeval compare --fail-on-regression --md >"$RUNNER_TEMP/comment.md" || status=$?
          if [ -s "$RUNNER_TEMP/comment.md" ]; then
            gh pr comment "$PULL_REQUEST" --body-file "$RUNNER_TEMP/comment.md"
          fi
          exit "$status"
        env:
          GH_TOKEN: ${{ github.token }}
          PULL_REQUEST: ${{ github.event.number }}

      # In CI a run records itself. Here, recording again makes a refusal fail the job.
      - name: Commit the run
        if: github.event_name == 'push'
        run: |
          reeval record "$RUN_ID"
          git config user.name "github-actions[bot]"
          git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
          git add evals/.history
          git commit --message "Record eval run $RUN_ID"
          git pull --rebase
          git push
        env:
          RUN_ID: ${{ steps.evals.outputs.run-id }}

      - uses: actions/upload-artifact@v4
        if: always() && steps.evals.outputs.run-id
        with:
          name: evals
          path: .reeval/runs
          include-hidden-files: true
