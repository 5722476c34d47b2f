# Firecracker on real KVM, which GitHub's Linux runners have.
name: KVM

on:
  workflow_dispatch:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  firecracker:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    defaults:
      run:
        # As root, for the jailer. A test that skips is a failure.
        shell: sudo env CI=true FIRECELL_BACKEND=firecracker bash -euo pipefail {0}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Set up
        run: |
          # For the tests that run as an ordinary user.
          chmod 0666 /dev/kvm
          chmod a+x /home/runner
          sysctl kernel.apparmor_restrict_unprivileged_userns=0
          scripts/install "[dev]"
          .venv/bin/firecell setup
      - name: Check the host in full
        run: .venv/bin/firecell doctor --full
      - name: Run the Firecracker lane
        run: .venv/bin/pytest tests/lanes -k test_on_firecracker
      - name: Run the benchmarks
        run: .venv/bin/python -m benchmarks create exec waking saves memory --runs 20
