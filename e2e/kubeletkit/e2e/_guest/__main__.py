from kubeletkit.e2e._guest.command import main

if __name__ == "__main__":
    main()
