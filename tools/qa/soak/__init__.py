"""`//e2e:soak`: mixed operations on the built-in node, while everything around it is killed.

A round is a burst of operations with at most one fault in its middle. Then the cluster gets time
to settle, and is audited. The first two thirds of a run kill processes. The last third lets them
live, and empties the node after each of its laps, so that what they use can be compared.
"""
