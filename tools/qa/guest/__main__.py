from tools.qa.guest.command import main

if __name__ == "__main__":
    main()
