"""`python -m catch_mri`, which is how torchrun starts the command."""

from catch_mri.cli import main

if __name__ == "__main__":
    main()
