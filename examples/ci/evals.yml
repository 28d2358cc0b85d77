# Copy this to .github/workflows/evals.yml. Runs on main are committed to evals/.history, and a
# pull request fails if it regresses against the nearest of them.
#
# Set two repository variables: REEVAL_GIT_URL, the address of a clone of pytest-reeval that you
# trust, and REEVAL_COMMIT, the full SHA of the commit to install. The package is on no index, so
# whatever has its name there is someone else's, and would be given your key.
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

      - name: Install pytest-reeval
        run: |
          if [[ ! $REEVAL_GIT_URL =~ ^(https|ssh|file):// ]]; then
            echo "::error::Set the repository variable REEVAL_GIT_URL to the https:// or ssh:// address of a clone of pytest-reeval."
            exit 1
          fi
          if [[ ! $REEVAL_COMMIT =~ ^[0-9a-f]{40}$ ]]; then
            echo "::error::Set the repository variable REEVAL_COMMIT to a commit's SHA, with all 40 digits. A branch or a tag can be moved."
            exit 1
          fi
          pip install "git+$REEVAL_GIT_URL@$REEVAL_COMMIT"
        env:
          REEVAL_GIT_URL: ${{ vars.REEVAL_GIT_URL }}
          REEVAL_COMMIT: ${{ vars.REEVAL_COMMIT }}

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
