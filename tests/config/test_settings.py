import os
import re
from pathlib import Path

import pytest

from ortcache.config import reading, units
from ortcache.config.settings import Settings
from tests.support.harness import ROOT, cli, cli_json

EXAMPLE = (ROOT / "config/example.toml").read_text()


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "cache.toml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return reading.load()

    return load


def test_the_example_shows_the_defaults_and_its_comments_are_valid(load):
    assert load(EXAMPLE) == Settings() == load("")
    active = re.sub(r"^# (?=\[recipes|\w+ = )", "", EXAMPLE, flags=re.MULTILINE)
    assert load(active).recipe("intel").providers == (
        "OpenVINOExecutionProvider",
        "CPUExecutionProvider",
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_as_editors_save_them(load, encoding, newline):
    assert load("[build]\njobs = 5\n".replace("\n", newline).encode(encoding)).build.jobs == 5


@pytest.mark.parametrize(
    ("written", "size"),
    [
        ("'5G'", 5 * 10**9),
        ("'5 GB'", 5 * 10**9),
        ("'5GiB'", 5 << 30),
        ("'1.5 mb'", 1_500_000),
        ("4096", 4096),
        (2**63 - 1, 2**63 - 1),
    ],
)
def test_sizes(load, written, size):
    assert load(f"store.max_size = {written}").store.max_size == size


def test_paths_and_short_forms(load, tmp_path):
    settings = load("""watch.folders = ["~/a", "../b", {path = "/c/", recipes = "r"}]
[recipes.r]
providers = ["cuda", "CPUExecutionProvider", "TensorRT"]
python = "env/bin/python"
config_entries = { session.disable_prepacking = true }""")
    assert [f.path for f in settings.watch.folders] == [
        str(Path.home() / "a"),
        str(tmp_path.parent / "b"),
        str(tmp_path / "/c"),
    ]
    recipe = settings.recipe("r")
    assert [name.removesuffix("ExecutionProvider") for name in recipe.providers] == [
        "CUDA",
        "CPU",
        "Tensorrt",
    ]
    assert (recipe.python, recipe.config_entries) == (
        str(tmp_path / "env/bin/python"),
        {"session.disable_prepacking": 1},
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[store]\nmax-size = 1", "unknown setting 'store.max-size'; did you mean 'max_size'?"),
        ("[stor]", "did you mean 'store'?"),
        ("jobs = 1", "it belongs under [build]"),
        ("store = 1", "store: expected a table"),
        ("build.jobs = 0", "build.jobs: Expected `int` >= 1"),
        ("build.timeout = 'soon'", "build.timeout: expected a duration"),
        ("store.max_size = '1,5G'", "store.max_size: expected a size"),
        ("store.max_size = 0", "more than zero"),
        ("recipes.a.providers = ['opnvino']", "did you mean 'openvino'?"),
        ("recipes.a.quantize = 'int4'", "recipes.a.quantize: 'int4' is not valid"),
        ("recipes.a.quantize = true", "choose from int8"),
        ("recipes.a.optimization = 9", "choose from disable, basic, extended, layout, all"),
        ("recipes.a.providers = ['gpu']", "choose from cpu, cuda, tensorrt,"),
        ("watch.recipes = 'fast'\n[recipes.FAST]\n[recipes.b]", "'FAST'? choose from FAST, b"),
        ("watch.poll = True", "true and false in lower case"),
        ("build.jobs = 1".encode("utf-16-le"), "save the file as UTF-8"),
        ("build.jobs = 1".encode("utf-32"), "save the file as UTF-8"),
        ("build.jobs = 1".encode("utf-16")[:-1], "line 1 is not UTF-16"),
        ("watch.recipes = ['a']", "no recipe 'a'"),
        ("watch.folders = [{recipes = []}]", "watch.folders: path: expected the name of a folder"),
        ("remote.url = 's3://me:hunter2@bucket'", "not in the URL"),
        ("remote.url = 'ftp://x'", "starts with s3://"),
        ("[store\n", "line 1"),
        (r'watch.folders = ["C:\Users\me"]', "in 'single quotes'"),
        ("build.jobs =\xa02", "no-break space"),
        (b"\n# caf\xe9", "line 2 is not UTF-8"),
    ],
)
def test_mistakes_are_named_with_their_file(load, tmp_path, content, message):
    with pytest.raises(reading.SettingsError) as caught:
        load(content)
    assert str(caught.value).startswith(f"{tmp_path}{os.sep}cache.toml: ")
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_choices_may_be_in_any_letter_case(load):
    text = """remote.url = "{}://Bucket"
remote.upload = "{}"
store.max_size = "5{}"
recipes.a = {{ quantize = "{}", optimization = "{}", providers = ["{}", "{}"] }}"""
    words = ("s3", "true", "GiB", "int8", "extended", "OpenVINOExecutionProvider", "cpu")
    expected = load(text.format(*words))
    assert expected.remote.url == "s3://Bucket"
    for change in (str.upper, str.lower, str.title):
        assert load(text.format(*map(change, words))) == expected


def test_config_says_where_each_setting_comes_from(load):
    load("store.max_size = '1G'\nremote.options = {secret_access_key = 'hunter2'}")
    settings = cli_json("config", env={"ORTCACHE_REMOTE": "s3://b"})["settings"]
    assert settings["store.max_size"] == {"value": 10**9, "origin": "file"}
    assert settings["build.jobs"] == {"value": 2, "origin": "default"}
    assert settings["remote.url"] == {"value": "s3://b", "origin": "ORTCACHE_REMOTE"}
    assert "hunter2" not in str(settings) + cli("config").stdout


def test_formats():
    assert [units.format_size(n) for n in (0, 999, 999_999, 1_234_000_000)] == [
        "0 B",
        "999 B",
        "1 MB",
        "1.23 GB",
    ]
    assert [units.format_duration(n) for n in (0.25, 12.34, 90, 86400)] == [
        "0.25 s",
        "12.3 s",
        "1.5 min",
        "1 d",
    ]
