name: Regenerate

on:
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
    inputs:
      runner:
        description: Runner label. The whole release needs your own runner, with 100 GB free beside the zips.
        default: self-hosted
        required: true
      raw:
        description: Folder of zips on the runner, or doi:10.7281/T1/JC64MK if the archive lets the runner in
        default: ~/c3vd/raw
        required: true
      datasets:
        description: Folder on the runner, outside the workspace, that keeps each repo's dataset between runs
        default: ~/c3vd/datasets
        required: true
      config:
        description: Config name or file; blank for the settings that the dataset remembers
        required: false
      include:
        description: Video name pattern; blank for all registered v2 videos
        required: false
      repo_id:
        description: Hub dataset to push to, as USER/NAME
        required: true
      prune:
        description: Drop videos that are gone from RAW or not selected, on the runner and on the Hub
        type: boolean
        default: false
      overwrite:
        description: Replace a dataset that has other settings or more frames, on the runner and on the Hub
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  demo:
    if: github.event_name != 'workflow_dispatch'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: python -m pip install --constraint requirements.lock .
      - run: python scripts/regenerate.py check regenerated
      - uses: actions/upload-artifact@v7
        with:
          name: card-and-preview
          path: |
            regenerated/two-workers/README.md
            regenerated/two-workers/assets
            regenerated/two-workers/preview.html

  release:
    if: github.event_name == 'workflow_dispatch'
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 1440
    concurrency: regenerate-${{ inputs.repo_id }}
    env:
      RAW: ${{ inputs.raw }}
      OUT: ${{ inputs.datasets }}/${{ inputs.repo_id }}
      CONFIG: ${{ inputs.config }}
      INCLUDE: ${{ inputs.include }}
      REPO_ID: ${{ inputs.repo_id }}
      PRUNE: ${{ inputs.prune && '--prune' || '' }}
      OVERWRITE: ${{ inputs.overwrite && '--overwrite' || '' }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: python -m pip install --constraint requirements.lock .
      - name: Check the token, the repo and the disk
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: >-
          python scripts/regenerate.py preflight "$OUT" "$REPO_ID"
          --raw="$RAW" --config="$CONFIG" --include="$INCLUDE" ${PRUNE:+"$PRUNE"} ${OVERWRITE:+"$OVERWRITE"}
      - name: Build and verify
        run: >-
          python scripts/regenerate.py build "$OUT"
          --raw="$RAW" --config="$CONFIG" --include="$INCLUDE" ${PRUNE:+"$PRUNE"} ${OVERWRITE:+"$OVERWRITE"}
      - name: Push
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: python scripts/regenerate.py push "$OUT" "$REPO_ID" ${PRUNE:+"$PRUNE"} ${OVERWRITE:+"$OVERWRITE"}
