"""Builds and starts the Maven projects in examples/java."""

import fcntl
import hashlib
import shutil
import subprocess
from pathlib import Path

from tests.support.processes import Process, require

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "java"
BUILDS = ROOT / ".tools" / "java"

# Small, and quick to start: these processes live for a minute or two.
JVM_OPTIONS = ("-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData")


def build(example, profile=None):
    """The example's class path. Maven runs only if the sources changed, and in one test run at a time."""
    source, folder = EXAMPLES / example, BUILDS / "-".join(filter(None, (example, profile)))
    files = [source / "pom.xml", *sorted(path for path in (source / "src").rglob("*") if path.is_file())]
    contents = [(str(path.relative_to(source)), path.read_bytes()) for path in files]
    digest = hashlib.sha256(repr(contents).encode()).hexdigest()
    stamp, libraries = folder / "digest", folder / "libraries"
    BUILDS.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != digest:
            maven = require("mvn", "install Maven and a JDK of version 17 or later")
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(source, folder, ignore=shutil.ignore_patterns("target"))
            goals = ["compile", "dependency:build-classpath", f"-Dmdep.outputFile={libraries}"]
            options = ["--batch-mode", "--quiet", "-DincludeScope=runtime"]
            command = [maven, *options, *([f"-P{profile}"] if profile else []), *goals]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert result.returncode == 0, f"cannot build {example}:\n{result.stdout}{result.stderr}"
            stamp.write_text(digest)
    return f"{folder / 'target' / 'classes'}:{libraries.read_text().strip()}"


def start_java(example, main, *arguments, profile=None, properties=None, env=None, cwd=None):
    """Start the class `main` as a `Process`. `properties` become system properties, which Spring reads."""
    java = require("java", "install a JDK of version 17 or later")
    defined = [f"-D{name}={value}" for name, value in (properties or {}).items()]
    env = {"CLASSPATH": build(example, profile), **(env or {})}
    return Process(java, *JVM_OPTIONS, *defined, main, *arguments, env=env, cwd=cwd)
