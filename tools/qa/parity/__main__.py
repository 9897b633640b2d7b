from tools.qa.parity.command import main

if __name__ == "__main__":
    main()
