from kubeletkit.cli import main

main()
