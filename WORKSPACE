# Marks the root for tools that look for this file. Dependencies are in MODULE.bazel.
