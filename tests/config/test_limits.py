"""Settings files that are too large, too deep or not files at all."""

import os
import sys
from pathlib import Path

import pytest

import ortcache
from ortcache._common import bundle_format, paths
from ortcache.config import document, reading, units
from ortcache.config.settings import Settings
from tests.support import systems
from tests.support.harness import cli, run

# Several of these would take minutes or gigabytes if any step were quadratic.
MANY = 100_000
TOO_DEEP = "is nested too deeply"
WRONG = {
    "long list": ("watch.folders = [" + '"~nobody",' * 20_000 + "]", "more than 1,000 items"),
    "arrays": ("a = " + "[" * MANY + "]" * MANY, TOO_DEEP),
    "unclosed arrays": ("a = " + "[\n" * MANY, f"line 17 {TOO_DEEP}"),
    "inline tables": ("a = " + "{a=" * 1000 + "1" + "}" * 1000, TOO_DEEP),
    "dotted key": ("a." * MANY + "a = 1", TOO_DEEP),
    "quoted dotted key": ("'a' . " * 10_000 + "a = 1", TOO_DEEP),
    "table header": ("[" + "a." * MANY + "a]", TOO_DEEP),
    "array of tables": ("[[" + "a." * MANY + "a]]", TOO_DEEP),
    "after a long string": ('a = """\n"#"""" \nb = \'\'\'\'#\'\'\'\nc = ' + "[" * 999, TOO_DEEP),
    "after a backslash": ("a = ['\\', \"\\\\\", " + "[" * 999, TOO_DEEP),
    "both at their limits": (
        "store.max_size = " + ("{" + "a." * 15 + "a=") * 16 + "1" + "}" * 16,
        "expected a size",
    ),
    "size": ("#" * (paths.MAX_SETTINGS_BYTES + 1), "larger than 256 kB"),
    "decimal": ("build.jobs = " + "9" * MANY, "too large"),
    "hexadecimal": ("build.jobs = 0x" + "f" * MANY, "build.jobs: the number is too large"),
    "number as text": (f"recipes.a.dimensions.n = '{2**63}'", "recipes.a.dimensions"),
    "huge size": (f"store.max_size = '{'9' * 400}G'", "too large"),
    "huge duration": (f"build.timeout = '{'9' * 400}'", "too large"),
    "nan": ("build.timeout = nan", "build.timeout: expected a finite number"),
    "inf": ("remote.options.a = 1e999", "remote.options.a: expected a finite number"),
    "inf as text": ("build.jobs = 'inf'", "build.jobs"),
    "NUL": ('watch.folders = ["a\\u0000"]', "NUL character"),
    "spaces in a size": (f"store.max_size = '1{' ' * 2 * MANY}!'", "expected a size"),
    "unclosed string": ('a = "' + "a\\\\" * 80_000, "Unterminated string"),
    "quotes": ("a = " + '"\\' * MANY, "cache.toml: "),
    "long key": ("ab" * MANY + " = 1", "unknown setting"),
    "repeated long key": (f"[{'a' * MANY}]\n" * 2, "twice"),
    "long provider": (f"recipes.a.providers = '{'cuda' * 50_000}'", "choose from cpu"),
    "long recipes": (f"watch.recipes = '{'ab' * 50_000}'\n[recipes.{'ba' * 50_000}]", "no recipe"),
    "many recipes": (
        "watch.recipes = 'r'\n" + "".join(f"[recipes.r{n}]\n" for n in range(10_000)),
        "r29, ...",
    ),
    "long entries": (f"[recipes.a.config_entries.{'a' * MANY}]\nb = 1", "longer than 1024"),
    "long glob": (f"watch.include = '{'[' * MANY}'", "length <= 500"),
    "long path": (f"watch.folders = '{'a/' * MANY}..'", "longer than 4096"),
}


@pytest.fixture
def file():
    return Path(paths.config_file())


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_file_is_refused_briefly_and_the_last_good_settings_stay(file, case):
    content, cause = WRONG[case]
    file.write_text("build.jobs = 7")
    live = reading.LiveSettings(str(file))
    file.write_bytes(content.encode())
    assert live.reload().build.jobs == 7
    assert cause in live.problem
    assert len(live.problem) < len(str(file)) + 700
    file.write_text("build.jobs = 8")
    assert (live.reload().build.jobs, live.problem) == (8, None)


def test_punctuation_in_strings_and_comments_is_not_nesting(file):
    odd = "[{." * 2 * document.MAX_DEPTH
    text = f'''# {odd}
watch.exclude = ["\\"{odd}", '{odd}', """\n"{odd}""", \'\'\'\n'{odd}\'\'\']
'''
    file.write_bytes(text.encode().ljust(paths.MAX_SETTINGS_BYTES))
    assert reading.load().watch.exclude == (f'"{odd}', odd, f'"{odd}', f"'{odd}")


@systems.unix("Windows has no /dev/null")
def test_the_null_device_means_the_defaults():
    assert reading.load(os.devnull) == Settings()


def test_a_read_that_failed_is_tried_again(file, monkeypatch):
    def denied(name):
        raise PermissionError(13, "Permission denied")

    live = reading.LiveSettings(str(file))
    file.write_text("build.jobs = 7")
    with monkeypatch.context() as patch:
        patch.setattr(paths, "read_settings", denied)
        assert (live.reload(), live.problem) == (Settings(), f"{file}: Permission denied")
    assert (live.reload().build.jobs, live.problem) == (7, None)


def make_huge(file):
    with file.open("wb") as out:
        out.truncate(50_000_000)


ODD_FILES = [
    pytest.param(lambda file: file.write_text(WRONG["arrays"][0]), TOO_DEEP, id="deep"),
    pytest.param(make_huge, "larger than", id="huge"),
    pytest.param(Path.mkdir, "it is a folder", id="folder"),
    pytest.param(
        lambda file: os.mkfifo(file),
        "not a regular file",
        id="FIFO",
        marks=systems.unix("Windows has no FIFOs"),
    ),
    pytest.param(
        lambda file: file.symlink_to("/dev/zero"),
        "not a regular file",
        id="device",
        marks=systems.links,
    ),
]


@pytest.mark.parametrize(("make", "cause"), ODD_FILES)
def test_apps_are_served_with_and_without_a_daemon(cache, path, file, make, cause):
    cli("build", path)
    make(file)
    assert ortcache.session(path, wait=True).ortcache.state == "hit"
    assert cause in cache.status()["daemon"]["problems"][0]
    assert cause in cli("config", code=1).stderr
    cache.stop()
    bundle_format.settings_digest()
    other = path.with_name("other.onnx")
    other.write_bytes(path.read_bytes())
    run(sys.executable, "-c", "import sys, ortcache; ortcache.session(sys.argv[1])", other)


def test_durations_that_mean_forever_work(cache, path, tmp_path):
    cache.configure(f"""
build = {{ timeout = "999999999w", remember = "999999999w" }}
watch = {{ rescan = "999999999w", folders = ['{path.parent}'] }}
remote = {{ timeout = "999999999w", url = 'file://{tmp_path}/shared' }}""")
    assert reading.load().build.timeout == units.MAX_SECONDS
    cli("push", path)
    cli("gc", "--older-than", "999999999w")
    assert "too large" in cli("gc", "--max-size", "9" * 20, code=2).stderr
