"""An ordinary ONNX Runtime app that knows nothing of ortcache. It times one session's creation.

    python examples/app.py [MODEL]

Without a MODEL it downloads a Piper text-to-speech voice of 64 MB, for which it needs the package
huggingface-hub.
"""

import sys
import time

import onnxruntime

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def download_voice() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("rhasspy/piper-voices", VOICE)


path = sys.argv[1] if len(sys.argv) > 1 else download_voice()
started = time.perf_counter()
session = onnxruntime.InferenceSession(path)
print(f"created the session in {1000 * (time.perf_counter() - started):.0f} ms")
