"""usage: python -S measure.py CORES COMMAND...

Runs the command on that many cores, and prints its seconds and peak memory as the last line.
A child's peak starts at its parent's size, which is why a process as small as this one stands between.
"""

import os
import sys
import time

cores, *command = sys.argv[1:]
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-int(cores) :])
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024)
sys.exit(status != 0)
