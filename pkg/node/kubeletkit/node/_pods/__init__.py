"""The life of a pod on this node, from admission to removal.

`workers` watches the pods, admits them in turn and gives each a `worker`. That wakes on any news
and has its `runtime_manager` start or stop what `lifecycle` says is due, with the `configs` that
the runtime needs. Its `status_manager` publishes the `status`.

Once a container runs, the `probe_manager` takes it through its `hooks` and the `prober`, which
both act through `handlers`.
"""
