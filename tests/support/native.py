"""Helpers for tests of native apps: compiling small programs, and preparing the real apps."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx.helper import make_node as node

from tests.support.graphs import external, model, rand, save, tensor, value
from tests.support.harness import ORTCACHE, ROOT, cli, download, missing, program, run, tool

SANITIZED = ("-g", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
# The sources of libortcache.so.
CORE = sorted(ROOT.glob("native/*.c"))
RUN = (ORTCACHE, "run", "--")
SHARED = ("-shared", "-fPIC")
PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")

# Three real apps. Each prints its results. With one more argument, the first two print the seconds
# that their load took instead.
NODE = """const ort = require("onnxruntime-node"), started = performance.now();
ort.InferenceSession.create(process.argv[1]).then(async (session) => {
  if (process.argv[2]) return console.log((performance.now() - started) / 1000);
  const x = new ort.Tensor("float32", new Float32Array(64).fill(0.3), [2, 32]);
  console.log([...(await session.run({ x })).y.data].join());
});"""
SHERPA = """import hashlib, sys, time, numpy, sherpa_onnx as s
voice = s.OfflineTtsVitsModelConfig(
    model=sys.argv[1], tokens=sys.argv[2], noise_scale=0, noise_scale_w=0
)
started = time.perf_counter()
tts = s.OfflineTts(s.OfflineTtsConfig(model=s.OfflineTtsModelConfig(vits=voice)))
took = time.perf_counter() - started
(config := s.GenerationConfig()).phoneme_codepoints = [list(map(ord, "h\\u0259lo\\u028a."))]
samples = numpy.float32(tts.generate("Hello.", config).samples)
assert len(samples) > 5000 and samples.any()
print(took if sys.argv[3:] else hashlib.sha256(samples).hexdigest())"""
GENAI = """import sys, onnxruntime_genai as g
model = g.Model(sys.argv[1])
params = g.GeneratorParams(model)
params.set_search_options(max_length=12)
generator = g.Generator(model, params)
generator.append_tokens([3, 1, 4])
while not generator.is_done():
    print(generator.get_logits().tobytes().hex())
    generator.generate_next_token()
print(list(generator.get_sequence(0)))"""


def installed(name, pattern):
    """Return the first file of this tool that matches, or skip the test."""
    found = sorted((ROOT / ".tools" / name).glob(pattern))
    return found[0].resolve() if found else missing(f"{name} is not installed; run `make tools`")


def library(name="onnxruntime-cpp"):
    """Return the libonnxruntime of conda-forge's package, or of the tool with this name."""
    if name == "onnxruntime-cpp":
        return installed(name, "lib/libonnxruntime.so")
    return installed(name, "lib/**/libonnxruntime.so.*")


def plugin_library(provider):
    """Return the library of the plugin for QNN or WebGPU."""
    name = provider.removesuffix("ExecutionProvider").lower()
    return installed("plugins", f"lib/*/site-packages/*/libonnxruntime_providers_{name}.so")


def plugin_steps(provider):
    """Return the arguments with which ``app.c`` registers and adds a ``providers.Provider``."""
    options = [f"option={name}={value}" for name, value in provider.options.items()]
    return [*options, f"plugin={provider.name}={plugin_library(provider.name)}"]


def headers():
    """Return the folder of ORT's C headers."""
    return installed("onnxruntime-cpp", "include/**/onnxruntime_c_api.h").parent


def compile_c(target, *arguments, compiler="cc"):
    """Compile and link with the headers of ORT and of ortcache, and return ``target``."""
    flags = ("-D_GNU_SOURCE", f"-I{headers()}", f"-I{ROOT}/native", "-pthread", "-o", target)
    run(program(compiler), *flags, *arguments)
    return target


def compile_text(target, text, *flags, compiler="cc"):
    """As ``compile_c``, for source code in a string."""
    source = target.with_name(target.name + (".c" if compiler == "cc" else ".cc"))
    source.write_text(text)
    return compile_c(target, source, *flags, compiler=compiler)


def same_as_under_env(*command, before=(), flags=(), **run_options):
    """Check that `ortcache run` changes neither the output nor the exit status of the command.

    ``before`` is a wrapper for both runs, and ``flags`` are those of `run`. Return the second run.
    """
    plain = run(*before, "env", *command, code=None, **run_options)
    ours = run(*before, ORTCACHE, "run", *flags, "--", *command, code=None, **run_options)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout), ours.stderr
    errors = ours.stderr.splitlines()
    if flags:  # they may ask for lines of ortcache's own
        errors = [line for line in errors if not line.startswith("ortcache: ")]
    assert errors == plain.stderr.splitlines()
    return ours


def linked_with_ort():
    """Return the flags that link a program with ``library()``."""
    folder = library().parent
    return f"-L{folder}", f"-Wl,-rpath,{folder}", f"-Wl,-rpath-link,{folder}", "-lonnxruntime"


def served(*command, flags=(), **run_options):
    """Run the command plainly and under `ortcache run --wait`, and check that both print the same.

    Return each session's state, paired with the rest of its line in the summary.
    """
    plain = run(*command, **run_options)
    done = cli("run", "--summary", "--wait", *flags, "--", *command, **run_options)
    lines = done.stderr.splitlines()
    ours = [line for line in lines if line.startswith("ortcache: ")]
    assert plain.stdout and done.stdout == plain.stdout
    assert len(lines) - len(ours) == len(plain.stderr.splitlines()), done.stderr
    return sessions_in(done.stderr)


def sessions_in(summary):
    """Return each session's state, paired with the rest of its line. Hints are left out."""
    ours = [line for line in summary.splitlines() if line.startswith("ortcache: ")]
    pairs = [tuple(line.split(None, 2)[1:]) for line in ours]
    return [pair for pair in pairs if pair[0] != "hint"]


def states(*command, **run_options):
    """As ``served``, but return only the states."""
    return [state for state, _ in served(*command, **run_options)]


def node_command(path):
    """Return the command of a Node app that loads and runs this model."""
    return (
        "env",
        f"NODE_PATH={installed('node', 'node_modules')}",
        program("node"),
        "-e",
        NODE,
        path,
    )


def sherpa_command(folder):
    """Write a Piper voice into the folder, and return the command of an app that speaks with it.

    sherpa-onnx reads from the voice's metadata what Piper reads from its JSON file.
    """
    repository, file = PIPER
    voice = onnx.load(download(repository, file))
    config = json.loads(download(repository, f"{file}.json").read_text())
    about = {"model_type": "vits", "comment": "piper", "language": "English", "voice": "en-us"}
    onnx.helper.set_model_props(
        voice, about | {"has_espeak": "1", "n_speakers": "1", "sample_rate": "22050"}
    )
    tokens = (f"{symbol} {ids[0]}\n" for symbol, ids in config["phoneme_id_map"].items())
    (folder / "tokens.txt").write_text("".join(tokens))
    path = save(voice, folder / "voice.onnx")
    return tool("native-apps"), "-c", SHERPA, path, folder / "tokens.txt"


def genai_command(folder, seed=0, vocabulary_size=64, width=32):
    """Write a small decoder, and return the command of an onnxruntime-genai app that runs it.

    It has one layer, and its logits depend on the mean of all earlier tokens' embeddings.
    """
    past, present = (("batch", 1, length, width) for length in ("past", "total"))
    nodes = [
        node("Gather", ["embedding", "input_ids"], ["hidden"]),
        node("Unsqueeze", ["hidden", "one"], ["new"]),
        *(
            node("Concat", [f"past.0.{kind}", "new"], [f"present.0.{kind}"], axis=2)
            for kind in "kv"
        ),
        node("ReduceMean", ["present.0.k"], ["mean"], axes=[2], keepdims=0),
        node("Add", ["hidden", "mean"], ["mixed"]),
        node("MatMul", ["mixed", "head"], ["logits"]),
    ]
    nodes.insert(0, node("Constant", [], ["one"], value=tensor("one", np.int64([1]))))
    weights = [
        tensor("embedding", rand(seed, vocabulary_size, width)),
        tensor("head", rand(seed + 1, width, vocabulary_size)),
    ]
    inputs = [value("input_ids", ("batch", "length"), T.INT64)]
    inputs += [value(f"past.0.{kind}", past) for kind in "kv"]
    outputs = [value("logits", ("batch", "length", vocabulary_size))]
    outputs += [value(f"present.0.{kind}", present) for kind in "kv"]
    save(external(model(nodes, weights, inputs, outputs)), Path(folder, "model.onnx"))
    decoder = {
        "filename": "model.onnx",
        "session_options": {"log_id": "onnxruntime-genai", "provider_options": []},
        **dict.fromkeys(("head_size", "hidden_size"), width),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_hidden_layers"), 1),
        "inputs": {
            "input_ids": "input_ids",
            "past_key_names": "past.%d.k",
            "past_value_names": "past.%d.v",
        },
        "outputs": {
            "logits": "logits",
            "present_key_names": "present.%d.k",
            "present_value_names": "present.%d.v",
        },
    }
    about = {
        "type": "llama",
        "context_length": 32,
        "vocab_size": vocabulary_size,
        "decoder": decoder,
    }
    about |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    Path(folder, "genai_config.json").write_text(json.dumps({"model": about, "search": {}}))
    return tool("native-apps"), "-c", GENAI, folder
