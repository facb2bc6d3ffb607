"""A script that replaces a training job. It acts when the file `command` appears in the review directory."""

import json
import select
import sys
from pathlib import Path

CLASS_CHECKS = [
    {"name": "dog", "is_new": False, "object_count": 20, "before": 80, "after": 70},
    {"name": "cat", "is_new": False, "object_count": 20, "before": 60, "after": 62},
]
CHECKS = [{"source": "memory", "classes": CLASS_CHECKS}]


def send_progress(state="running", **fields):
    print(json.dumps({"state": state} | fields), flush=True)


def wait_for_server_exit(timeout=None):
    return bool(select.select([sys.stdin], [], [], timeout)[0])


def main():
    request = json.loads(sys.stdin.readline())
    send_progress(stages=[{"name": "Training", "done": 1, "total": 2}])
    command_path = Path(request["groups_path"]).with_name("command")
    while not (command_path.exists() and (command := command_path.read_text())):
        if wait_for_server_exit(0.02):
            return
    if command == "crash":
        sys.exit(3)
    if command == "forget" and request["max_loss"] is None:
        send_progress("failed", problem="'dog' lost 10.0", checks=CHECKS)
        return
    directory = Path(request["output_directory"], "lesson-1")
    directory.mkdir(parents=True)
    report = {"run": request["run_id"], "plan": request["plan"], "checks": CHECKS, "examples": []}
    report |= {"changes": [], "others": 0, "others_kept": 0, "photographs": 1, "warnings": []}
    (directory / "lesson.json").write_text(json.dumps(report))
    (directory / "model.json").touch()
    send_progress(lesson=1)
    if command == "write and hang":
        wait_for_server_exit()


if __name__ == "__main__":
    main()
