"""The errors for a file that cannot be read as an ONNX model.

The class tells the daemon whether to try again later. The message is shown to the user after the
file's name, which is why it starts with "it".
"""

from ortcache._common.protocol import OrtcacheError


class ModelError(OrtcacheError):
    """The file is not an ONNX model, or cannot be read as one."""


class Unfinished(ModelError):
    """The model is being changed, or one of its files is still missing or incomplete."""


class Writing(Unfinished):
    """Another program has the file open for writing, and does not let others read it."""


class OrtFormat(ModelError):
    """The file is a model in ORT's own .ort format, and not in ONNX."""


def malformed(detail: str) -> ModelError:
    return ModelError(f"it is not an ONNX model, or is damaged: {detail}")


def recognize(head: bytes) -> ModelError | None:
    """Return a specific error if the first bytes show a file that is often taken for a model."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return ModelError("the file is empty")
    if text.startswith(b"version https://git-lfs"):
        return ModelError("it is a Git LFS pointer, not the model; run `git lfs pull`")
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        return ModelError("it is an HTML or XML page, not a model; download the model again")
    if head[4:8] == b"ORTM":
        return OrtFormat("it is in the .ort format, which is already optimized")
    for start, what in (
        (b"PK\x03\x04", "a zip archive"),
        (b"\x1f\x8b", "gzip data"),
        (b"{", "JSON"),
    ):
        if head.startswith(start):
            return ModelError(f"it is {what}, not an ONNX model")
    return None
