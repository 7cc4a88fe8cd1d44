"""Turns a request into a plan, and a plan into an artifact.

``ask`` defines a request, ``plan`` derives its key and options, and ``targets`` caches the plans.
``providers`` and ``kinds`` say how each execution provider saves and loads an artifact. ``builder``
is the daemon's entry point for a build, and ``pipeline`` runs the steps.

This package runs in the daemon, so it never imports onnxruntime and never reads a model. It has
worker processes do that.
"""
