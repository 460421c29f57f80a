"""What a command costs before and around its work: help, the demo, a small first run and an idle one."""

import statistics
import tempfile
from pathlib import Path

import commands
import common


def main() -> None:
    options = common.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        env = commands.new_machine(work)
        for photo in sorted((options.data / "flowers").glob("*/*.jpg"))[::10]:
            (work / "photos" / photo.parent.name).mkdir(parents=True, exist_ok=True)
            (work / "photos" / photo.parent.name / photo.name).write_bytes(photo.read_bytes())

        def command(*words: object) -> float:
            return commands.measure(commands.SHARDMILL, *words, env=env).seconds

        def run(store: str) -> float:
            return commands.run(work / "photos", work / store, env=env).seconds

        rows = [
            ("--help", statistics.median(command("--help") for _ in range(5))),
            ("the demo, first on the machine", command("demo", work / "demo")),
            ("the demo, in a new folder", command("demo", work / "another demo")),
            ("75 photos, first use of the default model", run("store")),
            ("75 photos, into a new store", run("another store")),
            ("nothing to do", statistics.median(run("store") for _ in range(3))),
        ]
    common.show("From the command's start to its end", ("command", "seconds"), rows)


if __name__ == "__main__":
    main()
