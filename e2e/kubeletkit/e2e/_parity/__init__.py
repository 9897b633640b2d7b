"""Random operations on the built-in node and on the real kubelet, which must look alike.

A run has several lanes. A lane is one `Subject` with a namespace of its own, made once for each
node and fed the same random numbers. In each round every lane draws an operation and both nodes
carry it out; then what each lane observes must become equal. Now and then both nodes restart.
"""
