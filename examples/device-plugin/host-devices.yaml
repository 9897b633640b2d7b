# kubeletkit plugin --config host-devices.yaml
version: 1
resources:
  - name: example.com/fuse
    paths: [/dev/fuse]
    count: 10
  - name: example.com/serial
    paths:
      - /dev/ttyUSB*
      - /dev/ttyACM*
      - /dev/serial/by-id/* # A port and its link are one device, with both names.
  - name: example.com/sound
    paths: [/dev/snd/*]
    together: true
  - name: example.com/ftdi
    usb:
      - vendor: "0403"
        product: "6001"
