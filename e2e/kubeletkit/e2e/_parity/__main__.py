from kubeletkit.e2e._parity.command import main

if __name__ == "__main__":
    main()
