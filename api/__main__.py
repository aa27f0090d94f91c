"""`python -m hlofuse`."""

from hlofuse.cli.main import main

if __name__ == "__main__":
    main()
