# A training server: two sockets, each with four GPUs that can be split, and a NIC.
version: 1
sockets: 2
coresPerSocket: 32
threadsPerCore: 2
memory: 1Ti
devices:
  - name: gpu
    count: 8
    driver: gpu.example.com
    class: "0302"
    attributes: {model: sim-80, driverVersion: {version: 1.0.0}}
    capacity: {memory: 80Gi, multiprocessors: 132}
    partitions:
      - {name: half, count: 2, capacity: {memory: 40Gi, multiprocessors: 66}}
  - name: nic
    count: 2
    resource: example.com/nic
    device: "0002"
    class: "0207"
