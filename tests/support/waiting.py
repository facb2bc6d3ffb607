"""Polling for a condition that another thread or process makes true."""

import time


def wait_until(condition, timeout=60, poll_interval=0.05):
    """Return the first truthy value of `condition()`, failing after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} seconds"
        time.sleep(poll_interval)
    return result
