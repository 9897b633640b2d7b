# Two sockets of four NUMA nodes, each node with two last-level caches, at uneven distances.
version: 1
sockets: 2
coresPerSocket: 32
threadsPerCore: 2
numaNodes: 8
caches: 16
memory: 256Gi
hugepages: {2Mi: 4096}
distances:
  - [10, 11, 12, 12, 32, 32, 28, 32]
  - [11, 10, 12, 12, 32, 32, 32, 28]
  - [12, 12, 10, 11, 28, 32, 32, 32]
  - [12, 12, 11, 10, 32, 28, 32, 32]
  - [32, 32, 28, 32, 10, 11, 12, 12]
  - [32, 32, 32, 28, 11, 10, 12, 12]
  - [28, 32, 32, 32, 12, 12, 10, 11]
  - [32, 28, 32, 32, 12, 12, 11, 10]
devices:
  - {name: accelerator, count: 8, resource: example.com/accelerator}
