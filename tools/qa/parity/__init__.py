"""Random operations on the built-in node and on the real kubelet, which must look alike.

A run has several lanes. A lane is one `Subject` with a namespace of its own, made once for each
node and fed the same random numbers. A lane draws an operation and both nodes carry it out; then
what it observes on them must become equal. Between rounds of these, both nodes may restart.
"""
