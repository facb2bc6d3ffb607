"""The allocator settings are permanent, so they are tested in another process."""

import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource
from kindof.system.allocator import retain_freed_memory

def count_page_faults():
    start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * 2**27
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start

count_page_faults()
print(count_page_faults())
retain_freed_memory()
count_page_faults()
print(count_page_faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_reusing_a_large_block_causes_no_page_faults():
    default_count, retained_count = map(int, subprocess.check_output([sys.executable, "-c", SCRIPT]).split())
    assert default_count >= 64  # the block has 64 huge pages
    assert retained_count < 8
