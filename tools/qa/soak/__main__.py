from tools.qa.soak.command import main

if __name__ == "__main__":
    main()
