"""The short form of the chaos test, with one fault of each kind."""

import subprocess
import sys
from pathlib import Path


def test_the_job_outlives_each_kind_of_fault_with_one_state_on_all_sites():
    # So short a run says nothing of the loss.
    script = Path(__file__).with_name("sites_chaos.py")
    subprocess.run([sys.executable, script, "--faults=6", "--no-yardstick"], check=True)
