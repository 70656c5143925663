"""Inside a guest: spawns a command at intervals, and prints the microseconds of each run.

Arguments: the count, the interval in seconds, the command.
"""

import os
import sys
import time


def run(command: list[str], environment: dict[bytes, bytes]) -> int:
    began = time.perf_counter_ns()
    reader, writer = os.pipe()
    output = [(os.POSIX_SPAWN_DUP2, writer, 1)]
    child = os.posix_spawn(command[0], command, environment, file_actions=output)
    os.close(writer)
    while os.read(reader, 4096):
        pass
    _, status = os.waitpid(child, 0)
    took = time.perf_counter_ns() - began
    os.close(reader)
    if status != 0:
        sys.exit(f"the command ended with status {status}")
    return took // 1000


def main() -> None:
    count, interval, command = int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]
    environment = dict(os.environb)
    run(command, environment)
    first, times = time.monotonic() + interval, []
    for turn in range(count):
        time.sleep(max(0, first + turn * interval - time.monotonic()))
        times.append(run(command, environment))
    print(*times)


main()
