# A node for packet processing: huge pages, and an SR-IOV card with 8 functions on each socket.
version: 1
sockets: 2
coresPerSocket: 16
threadsPerCore: 2
memory: 128Gi
hugepages: {1Gi: 32, 2Mi: 2048}
devices:
  - &card
    name: vf-a
    count: 8
    numaNodes: [0]
    resource: example.com/sriov
    pciAddress: "0000:3b:02.0"
    vendor: "8086"
    device: "1889"
    class: "0200"
  - {<<: *card, name: vf-b, numaNodes: [1], pciAddress: "0000:af:02.0"}
