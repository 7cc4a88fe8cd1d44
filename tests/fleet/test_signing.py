"""With remote.trusted_keys, only entries that one of those keys has signed are used."""

import json
import sys

import pytest

from tests.store.test_remote import served
from tests.support.graphs import save, seeded
from tests.support.harness import cli, run, tool


def keygen(file):
    (public,) = cli("keygen", file).stdout.splitlines()
    return public


def signs(machine, file):
    machine.configure(f"[remote]\nsigning_key = '{file.name}'")


def trusts(machine, *keys):
    machine.configure(f"[remote]\ntrusted_keys = {json.dumps(keys)}")


def entries(shared):
    return sorted((shared / "v1/manifests").iterdir())


def test_keygen(cache, tmp_path):
    public = keygen(file := tmp_path / "ci.key")
    private = file.read_text()
    assert (file.stat().st_mode & 0o777, public.startswith("ed25519:")) == (0o600, True)
    assert "exists already" in cli("keygen", file, code=1).stderr and file.read_text() == private
    assert "cannot be written" in cli("keygen", tmp_path / "no/key", code=1).stderr
    for setting in ("trusted_keys", "signing_key"):
        cache.configure(f"[remote]\n{setting} = {json.dumps(private)}")
        said = cli("config", code=1).stderr
        assert f"remote.{setting}" in said and private.splitlines()[1][:20] not in said


def test_what_is_not_signed_as_it_stands_is_refused(cache, other, shared, models, tmp_path):
    path, decoy = (save(seeded(seed), models / f"{seed}.onnx") for seed in range(2))
    trusts(other, keygen(tmp_path / "ci.key"))
    signs(cache, tmp_path / "ci.key")
    cli("push", decoy)
    of_decoy = json.loads(entries(shared)[0].read_text())
    before = entries(shared)
    cli("push", path)
    files = {file: json.loads(file.read_text()) for file in entries(shared) if file not in before}
    for cause, spoil in [
        ("not signed", lambda entry: {k: v for k, v in entry.items() if k != "signatures"}),
        ("not signed", lambda entry: entry | {"signatures": [1]}),
        ("by a trusted key", lambda entry: entry | {"signatures": {"ed25519:other": "x"}}),
        ("altered", lambda entry: entry | {"signatures": dict.fromkeys(entry["signatures"], 1)}),
        ("altered", lambda entry: entry | {"blobs": of_decoy["blobs"]}),
        ("altered", lambda entry: of_decoy | {"manifest": entry["manifest"]}),
        ("altered", lambda entry: entry | {"manifest": entry["manifest"] | {"label": "x"}}),
        ("moved", lambda entry: of_decoy),
    ]:
        for file, entry in files.items():
            file.write_text(json.dumps(spoil(entry)))
        assert cause in " ".join(cli("pull", path, code=1, env=other.env).stderr.split())
    assert not other.folders()
    assert served(other, path) == (1, 0)
    assert served(other, decoy) == (1, 1)
    assert "was refused" in " ".join(cli("status", env=other.env).stdout.split())


def test_keys_are_rotated_by_pushing_again(make_cache, cache, shared, path, tmp_path):
    old, new = (keygen(tmp_path / name) for name in ("old.key", "new.key"))
    cli("push", path)
    for name in ("old.key", "new.key"):
        (file := tmp_path / name).write_bytes(
            b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n")
        )
        signs(cache, file)
        assert "pushed" in cli("push", path).stdout
        assert "present" in cli("push", path).stdout
    for number, keys in enumerate(([old], [new], [])):
        trusts(machine := make_cache(f"machine{number}"), *keys)
        assert served(machine, path) == (0, 1)

    earlier, program = make_cache("earlier"), tool("ortcache-0.2.0", "ortcache")
    try:
        run(program, "pull", path, env=earlier.env)
    finally:
        run(program, "daemon", "stop", env=earlier.env)


def test_a_signer_does_not_vouch_for_what_others_wrote(cache, other, shared, path, tmp_path):
    cli("push", path, env=other.env)
    signs(cache, tmp_path / "ci.key")
    assert "ci.key cannot be read" in " ".join(cli("push", path, code=1).stderr.split())
    cli("clear", "--yes")
    cache.stop()
    keygen(tmp_path / "ci.key")
    cli("build", path)
    cli("push", path)
    assert served(cache, path) == (2, 0)


def test_a_mistake_in_the_settings_stops_downloads(cache, other, shared, path):
    cli("push", path)
    other.status()
    trusts(other, "misspelt")
    assert served(other, path) == (1, 0)


@pytest.mark.parametrize(
    ("package", "command"), [("obstore", "push"), ("obstore", "gc"), ("cryptography", "keygen")]
)
def test_a_missing_extra_names_the_command(cache, shared, path, tmp_path, package, command):
    (tmp_path / "site").mkdir()
    (tmp_path / f"site/{package}.py").write_text(f"raise ModuleNotFoundError(name={package!r})")
    argument = {"push": path, "gc": "--remote", "keygen": tmp_path / "key"}[command]
    said = cli(command, argument, code=1, env={"PYTHONPATH": str(tmp_path / "site")}).stderr
    assert f'{sys.executable} -m pip install "ortcache[remote]"' in said
