"""Fails if a dependency needs a newer Rust than the crate declares."""

import json
import subprocess
import sys


def main() -> None:
    command = ["cargo", "metadata", "--quiet", "--locked", "--all-features", "--format-version=1"]
    packages = json.loads(subprocess.check_output(command))["packages"]
    needs = [(p["name"], int((p["rust_version"] or "1.0").split(".")[1])) for p in packages]
    newer = [name for name, minor in needs if minor > dict(needs)["tensorduct"]]
    if newer:
        sys.exit(f"error: {', '.join(newer)} need a newer Rust than rust-version in Cargo.toml")


if __name__ == "__main__":
    main()
