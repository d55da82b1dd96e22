# Copy to .github/workflows/ in your own repository, and set the three values under `env`.
# It needs a self-hosted runner with the label gpu, and that GPU to itself.
#
# It runs on pushes, which only people with write access can make, and shows on the pull request of the pushed branch.
# No workflow can keep a fork from bringing one of its own. Before you add the runner, go to Settings > Actions > General:
#   public repository:   choose "Require approval for all external contributors", and approve no run that you have not read
#   private repository:  leave "Run workflows from fork pull requests" off
name: Attention kernels

on:
  push:
    branches: ["**"]

env:
  FABENCH: git+https://example.com/fabench.git@COMMIT # where you got fabench, at a fixed commit
  SUITE: bench.yaml
  KERNEL: kernel.py:attend

permissions:
  contents: read

jobs:
  measure:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # for the commit that the branch started from
          submodules: recursive
          persist-credentials: false
      - name: Install
        id: install
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
          source "$RUNNER_TEMP/venv/bin/activate"
          # What your kernel needs comes first, so that its torch is the one. A package of yours takes `pip install -e .`
          if [ -f requirements.txt ]; then pip install -r requirements.txt; fi
          pip install "$FABENCH"

      - name: Does it hold its gates? # first, since it runs the suite's `build`
        run: fabench sweep "$SUITE" --out "$RUNNER_TEMP/fabench/sweep"
      - name: Is it right on edge cases?
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: fabench check "$KERNEL" --out "$RUNNER_TEMP/fabench/check"
      - name: Is it slower than where the branch started?
        if: ${{ !cancelled() && steps.install.outcome == 'success' && github.ref_name != github.event.repository.default_branch }}
        env:
          MAIN: ${{ github.event.repository.default_branch }}
        run: fabench ab "$SUITE" "$(git merge-base "origin/$MAIN" HEAD)" HEAD --out "$RUNNER_TEMP/fabench/ab"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: fabench
          path: ${{ runner.temp }}/fabench

  report: # apart, so that no kernel's code runs beside a token that can write
    needs: measure
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: fabench
      - name: Join the reports
        run: |
          for page in ab/comparison.md sweep/report.md check/check.md; do
            if [ -f "$page" ]; then sed '/^!\[/d' "$page"; echo; fi  # the plots are in the artifact
          done > whole.md
          cat whole.md >> "$GITHUB_STEP_SUMMARY"
      - name: Post them on the branch's pull request
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          number=$(gh pr list --head "$GITHUB_REF_NAME" --json number,isCrossRepository \
            --jq 'map(select(.isCrossRepository | not))[0].number // empty')
          if [ -n "$number" ]; then
            head -c 65000 whole.md | gh pr comment "$number" --body-file - --edit-last --create-if-none
          fi
