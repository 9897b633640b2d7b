"""`python -m kubeletkit.e2e` is `kubeletkit e2e`."""

from kubeletkit.e2e.runner.command import main

if __name__ == "__main__":
    main()
